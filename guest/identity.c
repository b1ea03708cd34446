/* What must differ between the clones of one snapshot: the clock, the entropy and the hostname. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#include <linux/random.h>

#include "system.h"

#define FIRST_HOSTNAME "aenv"
#define LOOPBACK "127.0.1.1"

static char hostname[sizeof((struct identity *)0)->hostname] = FIRST_HOSTNAME;
/* What /etc/hosts gives for it. */
static char own_address[INET_ADDRSTRLEN] = LOOPBACK;

void identity_start(void)
{
    static const char HOSTS[] = "127.0.0.1\tlocalhost\n"
                                "::1\tlocalhost ip6-localhost ip6-loopback\n" LOOPBACK "\t" FIRST_HOSTNAME "\n";
    must(sethostname(hostname, strlen(hostname)), "set the hostname");
    if ((errno = write_text(kept.etc, "hosts", HOSTS)) || (errno = write_text(kept.etc, "resolv.conf", "")) ||
        (errno = write_text(kept.etc, "hostname", FIRST_HOSTNAME "\n")))
        die("write the files of /etc");
}

/* Overwrites in place: a running process never reads an empty file, and no page is freed and made anew. */
static void rewrite(const char *name, const char *text)
{
    int fd = openat(kept.etc, name, O_WRONLY | O_CLOEXEC);
    if (fd >= 0 && !write_all(fd, text, strlen(text)))
        ftruncate(fd, (off_t)strlen(text));
    close_if_open(&fd);
}

/* Replaces our line of /etc/hosts and keeps the user's. */
static void change_in_hosts(const char *address, const char *name)
{
    char line[sizeof own_address + sizeof hostname + 1], *hosts = read_text(kept.etc, "hosts");
    char *renamed = hosts ? malloc(strlen(hosts) + sizeof line + 1) : NULL;
    if (renamed) {
        stpcpy(stpcpy(stpcpy(stpcpy(line, own_address), "\t"), hostname), "\n");
        char *old = strstr(hosts, line);
        if (old)
            *old = 0;
        char *end = stpcpy(renamed, hosts);
        if (end > renamed && end[-1] != '\n')
            *end++ = '\n';
        end = stpcpy(stpcpy(stpcpy(stpcpy(end, address), "\t"), name), "\n");
        stpcpy(end, old ? old + strlen(line) : "");
        rewrite("hosts", renamed);
    }
    free(renamed);
    free(hosts);
}

static int set_hostname(const char *name)
{
    /* A resumed sandbox keeps a name that its user has set. */
    if (strcmp(name, hostname) == 0)
        return 0;
    if (sethostname(name, strlen(name)) < 0)
        return errno;
    /* The files are the user's to fill or lock, which must not keep the sandbox from starting. */
    char line[sizeof hostname + 1];
    stpcpy(stpcpy(line, name), "\n");
    rewrite("hostname", line);
    change_in_hosts(own_address, name);
    strcpy(hostname, name);
    return 0;
}

void identity_set_address(uint32_t address)
{
    char text[sizeof own_address] = LOOPBACK;
    if (address != INADDR_ANY)
        inet_ntop(AF_INET, &(struct in_addr){htonl(address)}, text, sizeof text);
    if (strcmp(text, own_address) != 0) {
        change_in_hosts(text, hostname);
        strcpy(own_address, text);
    }
}

static int reseed(const struct identity *identity)
{
    struct {
        int bits, size;
        uint8_t bytes[sizeof identity->entropy];
    } seed = {.bits = 8 * sizeof seed.bytes, .size = sizeof seed.bytes};
    memcpy(seed.bytes, identity->entropy, sizeof seed.bytes);
    /* Without the forced reseed, clones would give the same numbers for up to a minute. */
    return ioctl(kept.random, RNDADDENTROPY, &seed) < 0 ? errno : error_of(ioctl(kept.random, RNDRESEEDCRNG));
}

struct failure identity_apply(struct identity *identity)
{
    int error = reseed(identity);
    if (error)
        return FAILURE(error, "add entropy");
    struct timespec now = {(time_t)(identity->clock_ns / NS_PER_SECOND),
                           (long)(identity->clock_ns % NS_PER_SECOND)};
    if (clock_settime(CLOCK_REALTIME, &now) < 0)
        return FAILURE(errno, "set the clock");
    identity->hostname[sizeof identity->hostname - 1] = 0;
    return FAILURE(set_hostname(identity->hostname), "set the hostname");
}

#include <net/if.h>
#include <net/route.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "system.h"

#define INTERFACE "eth0"

/* An address on a private network belongs to one of these labels of the interface. */
static const char *const LABELS[] = {INTERFACE ":0", INTERFACE ":1", INTERFACE ":2", INTERFACE ":3",
                                     INTERFACE ":4", INTERFACE ":5", INTERFACE ":6", INTERFACE ":7"};

static int configure(unsigned long operation, void *argument)
{
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    int error = fd < 0 ? errno : error_of(ioctl(fd, (int)operation, argument));
    close_if_open(&fd);
    return error;
}

static void put_address(struct sockaddr *to, uint32_t address)
{
    struct sockaddr_in inet = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(address)};
    memcpy(to, &inet, sizeof inet);
}

static int bring_up(const char *name)
{
    struct ifreq interface = {0};
    strlcpy(interface.ifr_name, name, sizeof interface.ifr_name);
    int error = configure(SIOCGIFFLAGS, &interface);
    interface.ifr_flags |= IFF_UP;
    return error ? error : configure(SIOCSIFFLAGS, &interface);
}

static int set_address(const char *name, unsigned long operation, uint32_t address)
{
    struct ifreq interface = {0};
    strlcpy(interface.ifr_name, name, sizeof interface.ifr_name);
    put_address(&interface.ifr_addr, address);
    return configure(operation, &interface);
}

/* With a label, packets that take the route get that label's address as their source. */
static int add_route(const char *label, uint32_t destination, uint32_t netmask, uint32_t gateway)
{
    struct rtentry route = {.rt_flags = RTF_UP | RTF_GATEWAY, .rt_dev = (char *)label};
    put_address(&route.rt_dst, destination);
    put_address(&route.rt_genmask, netmask);
    put_address(&route.rt_gateway, gateway);
    return configure(SIOCADDRT, &route);
}

struct failure network_setup(struct cursor *request)
{
    uint32_t address = take_u32(request), netmask = take_u32(request), gateway = take_u32(request);
    const char *resolv_conf = take_string(request);
    int error = bring_up("lo");
    if (error || address == INADDR_ANY)
        return FAILURE(error, "bring up lo");
    /* Router solicitations would wake an idle guest, and forks would share one link-local address. */
    write_text(kept.proc, "sys/net/ipv6/conf/" INTERFACE "/disable_ipv6", "1");
    if ((error = set_address(INTERFACE, SIOCSIFADDR, address)) ||
        (error = set_address(INTERFACE, SIOCSIFNETMASK, netmask)) || (error = bring_up(INTERFACE)))
        return FAILURE(error, "bring up " INTERFACE);
    if (gateway != INADDR_ANY && (error = add_route(NULL, INADDR_ANY, INADDR_ANY, gateway)))
        return FAILURE(error, "add the default route");
    return FAILURE(write_text(kept.etc, "resolv.conf", resolv_conf), "write /etc/resolv.conf");
}

static struct in_addr address_of(const char *name)
{
    struct ifreq interface = {0};
    strlcpy(interface.ifr_name, name, sizeof interface.ifr_name);
    struct sockaddr_in inet = {0};
    if (!configure(SIOCGIFADDR, &interface))
        memcpy(&inet, &interface.ifr_addr, sizeof inet);
    return inet.sin_addr;
}

struct in_addr network_address(void)
{
    return address_of(INTERFACE);
}

/* A label that is set down loses its address, and the routes that have that as their source. */
static int remove_address(const char *label)
{
    struct ifreq interface = {0};
    strlcpy(interface.ifr_name, label, sizeof interface.ifr_name);
    return configure(SIOCSIFFLAGS, &interface);
}

/* Peers are behind the gateway, so the guest learns no address of a card that a copy would not have. */
static int add_address(const char *label, uint32_t address, uint32_t netmask, uint32_t gateway)
{
    int error = set_address(label, SIOCSIFADDR, address);
    error = error ? error : set_address(label, SIOCSIFNETMASK, UINT32_MAX);
    error = error ? error : add_route(label, address & netmask, netmask, gateway);
    return error == EEXIST ? 0 : error;
}

struct failure network_set_private(struct cursor *request)
{
    uint32_t gateway = take_u32(request), count = take_u32(request);
    uint32_t addresses[COUNT(LABELS)] = {0}, netmasks[COUNT(LABELS)] = {0};
    for (size_t i = 0; i < MIN(count, COUNT(LABELS)); i++) {
        addresses[i] = take_u32(request);
        netmasks[i] = take_u32(request);
    }
    if (request->bad || count > COUNT(LABELS))
        return FAILURE(EBADMSG, "agent");
    int error = 0;
    /* All removals come first, since an address may move to another label. */
    for (size_t i = 0; i < COUNT(LABELS) && !error; i++) {
        uint32_t present = ntohl(address_of(LABELS[i]).s_addr);
        if (present != INADDR_ANY && present != addresses[i])
            error = remove_address(LABELS[i]);
    }
    for (size_t i = 0; i < count && !error; i++)
        error = add_address(LABELS[i], addresses[i], netmasks[i], gateway);
    /* Clustered servers tell their peers the address of their own hostname. */
    identity_set_address(addresses[0]);
    return FAILURE(error, "set the private addresses");
}

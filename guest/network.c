#include <net/if.h>
#include <net/route.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "system.h"

#define INTERFACE "eth0"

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

static int set_address(unsigned long operation, uint32_t address)
{
    struct ifreq interface = {.ifr_name = INTERFACE};
    put_address(&interface.ifr_addr, address);
    return configure(operation, &interface);
}

static int add_default_route(uint32_t gateway)
{
    struct rtentry route = {.rt_flags = RTF_UP | RTF_GATEWAY};
    put_address(&route.rt_dst, INADDR_ANY);
    put_address(&route.rt_genmask, INADDR_ANY);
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
    if ((error = set_address(SIOCSIFADDR, address)) || (error = set_address(SIOCSIFNETMASK, netmask)) ||
        (error = bring_up(INTERFACE)))
        return FAILURE(error, "bring up " INTERFACE);
    if (gateway != INADDR_ANY && (error = add_default_route(gateway)))
        return FAILURE(error, "add the default route");
    return FAILURE(write_text(kept.etc, "resolv.conf", resolv_conf), "write /etc/resolv.conf");
}

struct in_addr network_address(void)
{
    struct ifreq interface = {.ifr_name = INTERFACE};
    struct sockaddr_in inet = {0};
    if (!configure(SIOCGIFADDR, &interface))
        memcpy(&inet, &interface.ifr_addr, sizeof inet);
    return inet.sin_addr;
}

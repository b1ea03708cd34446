#include "transport.h"

#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "events.h"
#include "protocol.h"
#include "util.h"

#define PORTS "/sys/class/virtio-ports/"
#define PORT_WAIT_US 2000
#define PORT_TRIES 15000
#define PAGE 4096
#define PAGES_A_READ 32

static struct endpoint listener = {.fd = -1}, connection = {.fd = -1};
static bool starved;

static int open_named_port(void)
{
    glob_t ports;
    int fd = -1;
    if (glob(PORTS "*/name", 0, NULL, &ports) != 0)
        return -1;
    for (size_t i = 0; i < ports.gl_pathc && fd < 0; i++) {
        char *name = read_text(AT_FDCWD, ports.gl_pathv[i]);
        if (name && strcmp(name, "aenv\n") == 0) {
            const char *port = ports.gl_pathv[i] + strlen(PORTS);
            char device[64];
            snprintf(device, sizeof device, "/dev/%.*s", (int)strcspn(port, "/"), port);
            fd = open(device, O_RDWR | O_NONBLOCK | O_CLOEXEC);
        }
        free(name);
    }
    globfree(&ports);
    return fd;
}

static void open_serial(void)
{
    /* The VMM announces a port, and then its name, some time after the driver has loaded. */
    int fd;
    for (int tries = 0; (fd = open_named_port()) < 0 && tries < PORT_TRIES; tries++)
        usleep(PORT_WAIT_US);
    if ((errno = endpoint_open(&connection, fd, EPOLLIN | EPOLLOUT)))
        die("open the virtio-serial port aenv");
}

static void open_vsock(void)
{
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
    int fd = must(socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a vsock socket");
    must(bind(fd, (struct sockaddr *)&address, sizeof address), "bind the vsock port");
    must(listen(fd, 16), "listen on the vsock port");
    if ((errno = endpoint_open(&listener, fd, EPOLLIN)))
        die("watch the vsock port");
}

void transport_open(void)
{
    char *parameters = read_text(kept.proc, "cmdline");
    if (parameters && strstr(parameters, "aenv.transport=vsock"))
        open_vsock();
    else
        open_serial();
    free(parameters);
}

bool transport_accept(void)
{
    bool replaced = false;
    while (listener.readable) {
        struct sockaddr_vm peer;
        socklen_t size = sizeof peer;
        int fd = accept4(listener.fd, (struct sockaddr *)&peer, &size, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            listener.readable = errno == ECONNABORTED;
        } else if (peer.svm_cid != VMADDR_CID_HOST) {
            close(fd); /* Over vsock's loopback any user of the guest could become root. */
        } else {
            endpoint_close(&connection);
            endpoint_open(&connection, fd, EPOLLIN | EPOLLOUT);
            connection.readable = connection.writable = connection.fd >= 0;
            replaced = true;
        }
    }
    return replaced;
}

/* A serial port gives one page to a read. With a part for each page, one call gets all that has come. */
static size_t read_more_pages(uint8_t *buffer, size_t size)
{
    struct iovec parts[PAGES_A_READ];
    size_t count = MIN(size / PAGE, COUNT(parts));
    for (size_t i = 0; i < count; i++)
        parts[i] = (struct iovec){buffer + i * PAGE, PAGE};
    ssize_t got = readv(connection.fd, parts, (int)count);
    return got > 0 ? (size_t)got : 0;
}

ssize_t transport_read(void *buffer, size_t size)
{
    if (!connection.readable)
        return 0;
    ssize_t got = read(connection.fd, buffer, size);
    if (got == PAGE && listener.fd < 0)
        return got + (ssize_t)read_more_pages((uint8_t *)buffer + PAGE, size - PAGE);
    if (got > 0)
        return got;
    connection.readable = false;
    if (got < 0 && errno == EAGAIN)
        return 0;
    if (listener.fd >= 0)
        endpoint_close(&connection);
    return TRANSPORT_HUNG_UP;
}

size_t transport_write(const void *data, size_t size)
{
    starved = false;
    if (!connection.writable)
        return 0;
    ssize_t written = write(connection.fd, data, size);
    /* The serial driver wants contiguous memory, which a guest under pressure may not have. */
    if (written < 0 && errno == ENOMEM)
        written = write(connection.fd, data, MIN(size, PAGE));
    if (written > 0)
        return (size_t)written;
    starved = written < 0 && errno == ENOMEM;
    connection.writable = starved;
    return 0;
}

bool transport_starved(void)
{
    return starved && connection.writable;
}

bool transport_connected(void)
{
    struct pollfd state = {.fd = connection.fd};
    return connection.fd >= 0 && poll(&state, 1, 0) == 0;
}

/* lwIP on an InfiniBand port, in one thread. It answers ping until it gets SIGTERM or SIGINT.
 *
 *     lwip DEVICE ADDRESS        such as: lwip mlx5_0:1 10.0.0.2
 */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <lwip/etharp.h>
#include <lwip/init.h>
#include <lwip/netif.h>
#include <lwip/timeouts.h>
#include <netif/ethernet.h>

#include "ipoib.h"

enum { LONGEST_FRAME = 14 + 4092, POOL_ALIGNMENT = 65536 };

static volatile sig_atomic_t is_stopped;

static void stop(int signal) { is_stopped = signal; }

static int64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * INT64_C(1000000) + time.tv_nsec / 1000;
}

static err_t send_frame(struct netif *netif, struct pbuf *packet)
{
	uint8_t frame[LONGEST_FRAME];
	uint16_t length = pbuf_copy_partial(packet, frame, sizeof(frame), 0);

	/* The link counts a frame that it drops. */
	return ipoib_send(netif->state, frame, length) == IPOIB_AGAIN ? ERR_MEM : ERR_OK;
}

static void receive_frames(struct netif *netif)
{
	uint8_t frame[LONGEST_FRAME];
	int length;

	while ((length = ipoib_receive(netif->state, frame, sizeof(frame))) > 0) {
		struct pbuf *packet = pbuf_alloc(PBUF_RAW, length, PBUF_RAM);

		if (packet && (pbuf_take(packet, frame, length) || netif->input(packet, netif)))
			pbuf_free(packet);
	}
}

static err_t set_up(struct netif *netif)
{
	memcpy(netif->name, "ib", 2);
	netif->output = etharp_output;
	netif->linkoutput = send_frame;
	netif->hwaddr_len = 6;
	netif->flags = NETIF_FLAG_BROADCAST | NETIF_FLAG_ETHARP | NETIF_FLAG_ETHERNET | NETIF_FLAG_IGMP;
	return ipoib_mac(netif->state, netif->hwaddr) ? ERR_IF : ERR_OK;
}

/* Tells lwIP and the user of a change. Returns whether the link can go on. */
static bool follow_state(struct netif *netif)
{
	static ipoib_message last;
	ipoib_message state;
	int status = ipoib_state(netif->state, &state);

	if (strcmp(state.text, last.text))
		printf("link %s\n", state.text);
	last = state;
	netif->mtu = ipoib_mtu(netif->state);
	if (status == IPOIB_OK)
		netif_set_link_up(netif);
	else
		netif_set_link_down(netif);
	return status == IPOIB_OK || status == IPOIB_DOWN;
}

static void sleep_until_needed(ipoib_link *link)
{
	struct pollfd port = { .fd = ipoib_descriptor(link), .events = POLLIN };
	int64_t time = now(), deadline = time, limit = time + sys_timeouts_sleeptime() * INT64_C(1000);

	ipoib_deadline(link, time, &deadline);
	poll(&port, 1, ((deadline < limit ? deadline : limit) - time + 999) / 1000);
}

int main(int count, char **arguments)
{
	static struct netif netif;
	ipoib_config config = ipoib_default_config();
	ip4_addr_t address, mask = { PP_HTONL(IP_CLASSC_NET) };
	ipoib_message why;
	ipoib_link *link;

	if (count != 3 || !ip4addr_aton(arguments[2], &address)) {
		fputs("usage: lwip DEVICE IPV4_ADDRESS\n", stderr);
		return 2;
	}
	config.max_mtu = 4096;
	config.seed = now();
	ipoib_memory memory = { .size = ipoib_memory_needed(config, true) };
	memory.start = aligned_alloc(POOL_ALIGNMENT, memory.size);
	int error = ipoib_open_port(arguments[1], &memory, config, now(), &link, &why);
	if (error) {
		fprintf(stderr, "lwip: %s (%s)\n", why.text, ipoib_error_text(error));
		free(memory.start);
		return 1;
	}
	ipoib_add_address(link, &address, sizeof(address));

	setlinebuf(stdout);
	signal(SIGINT, stop);
	signal(SIGTERM, stop);
	lwip_init();
	netif_add(&netif, &address, &mask, NULL, link, set_up, ethernet_input);
	netif_set_up(&netif);
	while (!is_stopped && follow_state(&netif)) {
		sleep_until_needed(link);
		ipoib_poll(link, now());
		receive_frames(&netif);
		sys_check_timeouts();
	}
	netif_remove(&netif);
	ipoib_close(link);
	free(memory.start);
	return !is_stopped;
}

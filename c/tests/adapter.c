/* An adapter by callbacks: one port that hears only itself, behind a cache that DMA does not see.
 * It runs the conformance suite, and then a link. With -DBOARD, the library has no operating system.
 */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ipoib.h"

enum { LID = 2, QPN = 0x48, MTU = 2048, GRH = 40, DEPTH = 128, TABLE = 64, MAD = 256 };
static const uint64_t BUS = 0x80000000;
static const uint8_t GID[16] = { 0xfe, 0x80, [8] = 2, [15] = 1 };

/* What the CPU sees, and what the device does. Only the hooks join them. */
static _Alignas(64) uint8_t cached[IPOIB_CHECK_MEMORY], ram[IPOIB_CHECK_MEMORY];

static struct nic {
	bool is_open, has_failed, is_used[TABLE];
	uint32_t qkey;
	ipoib_path paths[TABLE];
	uint8_t groups[TABLE][16], answers[16][MAD];
	ipoib_work receives[DEPTH];
	ipoib_completion done[2 * DEPTH];
	unsigned posted, first_done, last_done, first_answer, last_answer;
} nic;

static void complete(ipoib_completion completion)
{
	nic.has_failed |= completion.status < IPOIB_WORK_RECEIVED;
	nic.done[nic.last_done++ % (2 * DEPTH)] = completion;
}

static int find_group(const uint8_t *gid)
{
	for (int i = 0; i < TABLE; i++)
		if (!memcmp(nic.groups[i], gid, 16))
			return i;
	return -1;
}

static int start(void *, uint32_t, uint32_t) { return nic = (struct nic){ 0 }, IPOIB_OK; }
static void stop(void *) { nic.posted = 0; }
static int pkey(void *, uint16_t, uint16_t *pkey) { return *pkey = 0xffff, IPOIB_OK; }
static int restart_queue(void *, uint32_t) { return nic.has_failed = false, IPOIB_OK; }
static void destroy_address(void *, uint32_t handle) { nic.is_used[handle] = false; }
static void detach(void *, uint32_t, const uint8_t *gid, uint16_t) { memset(nic.groups[find_group(gid)], 0, 16); }
static bool post_receive(void *, const ipoib_work *work) { return nic.receives[nic.posted++] = *work, true; }
static void clean(void *, void *lines, size_t size) { memcpy(ram + ((uint8_t *)lines - cached), lines, size); }
static void invalidate(void *, void *lines, size_t size) { memcpy(lines, ram + ((uint8_t *)lines - cached), size); }
static void print(void *, const char *line) { puts(line); }

static int port(void *, ipoib_port_info *info)
{
	*info = (ipoib_port_info){ .lid = LID, .sm_lid = 1, .mtu = MTU, .pkey_count = 1,
				   .megabits = 10000, .state = IPOIB_PORT_ACTIVE };
	memcpy(info->gid, GID, 16);
	return IPOIB_OK;
}

static int open_queue(void *, uint16_t, uint32_t qkey, uint32_t, uint32_t *queue)
{
	if (nic.is_open)
		return IPOIB_EXHAUSTED;
	nic.is_open = true, nic.has_failed = false, nic.qkey = qkey, *queue = QPN;
	return IPOIB_OK;
}

static void close_queue(void *, uint32_t)
{
	nic.is_open = false;
	while (nic.posted)
		complete((ipoib_completion){ .id = nic.receives[--nic.posted].id, .status = IPOIB_WORK_FLUSHED });
}

static int create_address(void *, const ipoib_path *path, uint32_t *handle)
{
	for (*handle = 0; *handle < TABLE; ++*handle)
		if (!nic.is_used[*handle])
			return nic.is_used[*handle] = true, nic.paths[*handle] = *path, IPOIB_OK;
	return IPOIB_EXHAUSTED;
}

static int attach(void *, uint32_t, const uint8_t *gid, uint16_t)
{
	int place = find_group((uint8_t[16]){ 0 });

	return place < 0 ? IPOIB_EXHAUSTED : (memcpy(nic.groups[place], gid, 16), IPOIB_OK);
}

static bool post_send(void *, const ipoib_work *work)
{
	const ipoib_path *path = &nic.paths[work->address_handle];
	int status = nic.has_failed ? IPOIB_WORK_FLUSHED :
		     work->address - BUS > sizeof(ram) - work->length ? IPOIB_WORK_PROTECTION_ERROR : IPOIB_WORK_SENT;
	bool is_ours = work->remote_qpn == 0xffffff ? find_group(path->gid) >= 0 : work->remote_qpn == QPN;

	complete((ipoib_completion){ .id = work->id, .status = status });
	if (status || !is_ours || work->remote_qkey != nic.qkey || !nic.posted)
		return true;
	ipoib_work receive = nic.receives[--nic.posted];
	uint8_t *buffer = ram + (receive.address - BUS);
	status = GRH + work->length > receive.length ? IPOIB_WORK_LENGTH_ERROR : IPOIB_WORK_RECEIVED;
	if (status == IPOIB_WORK_RECEIVED) {
		memcpy(buffer + 8, GID, 16);
		memcpy(buffer + 24, path->gid, 16);
		memcpy(buffer + GRH, ram + (work->address - BUS), work->length);
	}
	complete((ipoib_completion){ receive.id, status, GRH + work->length, QPN, QPN, LID, path->is_global });
	return true;
}

static int poll(void *, ipoib_completion *completion)
{
	if (nic.first_done == nic.last_done)
		return 0;
	return *completion = nic.done[nic.first_done++ % (2 * DEPTH)], 1;
}

/* Stands in for the subnet administrator too: it grants every join, and has a path to this port. */
static void send_mad(void *, uint16_t, const uint8_t *mad)
{
	uint8_t *answer = memcpy(nic.answers[nic.last_answer++ % 16], mad, MAD), *record = answer + 56;

	answer[3] = mad[3] == 0x15 ? 0x95 : 0x81;
	if (mad[17] == 0x35) {
		answer[4] = memcmp(record + 8, GID, 16) ? 3 : 0;
		record[41] = LID, record[54] = 0x84, record[55] = 0x83;
	} else {
		memcpy(record + 32, (uint8_t[]){ 0, 0, 0x0b, 0x1b, 0xc0, record[15], 0x84, 0, 0xff, 0xff, 0x83 }, 11);
	}
}

static bool receive_mad(void *, uint8_t *mad)
{
	return nic.first_answer != nic.last_answer && memcpy(mad, nic.answers[nic.first_answer++ % 16], MAD);
}

#ifdef BOARD
void *ipoib_board_allocate(size_t size, size_t alignment) { return aligned_alloc(alignment, (size + alignment - 1) & -alignment); }
void ipoib_board_free(void *block) { free(block); }
void ipoib_board_panic(const char *message) { puts(message), abort(); }
#endif

static const ipoib_memory MEMORY = { cached, sizeof(cached), 0x80000000 };
static const ipoib_adapter ADAPTER = {
	NULL, start, stop, port, pkey, open_queue, restart_queue, close_queue, create_address, destroy_address,
	attach, detach, post_send, post_receive, poll, send_mad, receive_mad,
	.before_send = clean, .before_receive = clean, .after_receive = invalidate,
};

/* Polls for a tenth of a second. */
static int run(ipoib_link *link)
{
	static int64_t now;
	int status = IPOIB_DOWN;

	for (int i = 0; i < 100; i++)
		status = ipoib_poll(link, now += 1000);
	return status;
}

static void a_link_carries_frames(void)
{
	/* An ARP request, whose two sender addresses are filled in below. */
	uint8_t frame[64] = { 255, 255, 255, 255, 255, 255, [12] = 8, 6, 0, 1, 8, 0, 6, 4, 0, 1, [28] = 10, 0, 0, 1, [38] = 10, 0, 0, 2 };
	const uint8_t group[4] = { 239, 1, 2, 3 }, mgid[16] = { 0xff, 0x12, 0x40, 0x1b, 0xff, 0xff, [12] = 0x0f, 1, 2, 3 };
	ipoib_message text;
	ipoib_link *link;
	int64_t deadline;
	uint64_t echoes;

	assert(!ipoib_open_adapter(&ADAPTER, &MEMORY, ipoib_default_config(), 0, &link, NULL));
	assert(ipoib_state(link, &text) == IPOIB_DOWN && strstr(text.text, "probing"));
	assert(!ipoib_join(link, group, 4) && !run(link) && ipoib_mtu(link) == 2044 && find_group(mgid) >= 0);
	assert(ipoib_join(link, frame + 28, 4) == IPOIB_INVALID && strstr(ipoib_last_error(link), "10.0.0.1"));

	assert(!ipoib_mac(link, frame + 6) && !ipoib_mac(link, frame + 22) && !ipoib_send(link, frame, 42));
	assert(!run(link) && !ipoib_dropped(link, "own_echo", &echoes) && echoes >= 1);
	assert(ipoib_send(link, frame, 5) == IPOIB_DROPPED && strstr(ipoib_last_error(link), "truncated"));
	/* The link asks its stack which groups it has. */
	assert(ipoib_receive(link, frame, 1) > 14);
	while (ipoib_receive(link, frame, sizeof(frame)) != IPOIB_AGAIN)
		continue;
	assert(!ipoib_deadline(link, 200000, &deadline) && deadline > 200000 && deadline != IPOIB_NEVER);
	ipoib_close(link);
}

static void mistakes_are_errors(void)
{
	ipoib_config config = ipoib_default_config();
	ipoib_memory small = { cached, ipoib_memory_needed(config, false) - 1, BUS };
	ipoib_adapter adapter = ADAPTER;
	ipoib_message why;
	ipoib_link *link;

	assert(ipoib_open_adapter(&adapter, &small, config, 0, &link, &why) == IPOIB_CANNOT_REGISTER && !link);
	adapter.before_send = NULL;
	assert(ipoib_open_adapter(&adapter, &MEMORY, config, 0, &link, &why) == IPOIB_NOT_COHERENT);
	assert(strstr(why.text, "before_send"));
	adapter = ADAPTER, adapter.after_receive = NULL;
	assert(!ipoib_open_adapter(&adapter, &MEMORY, config, 0, &link, &why) && run(link) == IPOIB_NOT_COHERENT);
	assert(ipoib_state(link, &why) == IPOIB_NOT_COHERENT && strstr(why.text, "after_receive"));
	ipoib_close(link);
	adapter.poll = NULL;
	assert(ipoib_open_adapter(&adapter, &MEMORY, config, 0, &link, NULL) == IPOIB_INVALID);
	assert(ipoib_poll(NULL, 0) == IPOIB_INVALID && !strcmp(ipoib_error_text(IPOIB_DOWN), "the link is down"));
	assert(ipoib_open_port("no_such_hca", NULL, config, 0, &link, &why) < 0 && why.text[0]);
#ifndef BOARD
	/* A time at the end of the clock overflows, which a debug build turns into a panic. */
	fputs("The next panic is provoked, and must not cross into C.\n", stderr);
	assert(!ipoib_open_adapter(&ADAPTER, &MEMORY, config, 0, &link, NULL));
	assert(ipoib_poll(link, INT64_MAX) == IPOIB_PANICKED && ipoib_mtu(link) == IPOIB_PANICKED);
	ipoib_close(link);
#endif
}

int main(void)
{
	assert(!ipoib_check_adapter(&ADAPTER, &MEMORY, NULL, print));
	a_link_carries_frames();
	mistakes_are_errors();
	return puts("The C adapter conforms, and carries a link.") < 0;
}

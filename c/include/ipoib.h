/* IP over InfiniBand for C. docs/c.md is the guide.
 *
 * Generated from c/src. To make it again: UPDATE_HEADER=1 cargo test -p ipoib-c
 *
 * A link is used by one thread at a time, and never from within one of its own callbacks. Pointers
 * are valid for the lengths that are given. A null one is an error, unless the function allows it.
 * Times are microseconds on any one monotonic clock. */

#ifndef IPOIB_H
#define IPOIB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The port's states.
#define IPOIB_PORT_DOWN 0

#define IPOIB_PORT_INITIALIZING 1

#define IPOIB_PORT_ACTIVE 2

// How a work request has ended. A positive value is any other `ibv_wc_status`.
#define IPOIB_WORK_SENT 0

#define IPOIB_WORK_RECEIVED -1

#define IPOIB_WORK_PROTECTION_ERROR -2

#define IPOIB_WORK_LENGTH_ERROR -3

#define IPOIB_WORK_OPERATION_ERROR -4

#define IPOIB_WORK_FLUSHED -5

// What `poll_event` returns.
#define IPOIB_EVENT_NONE 0

#define IPOIB_EVENT_PORT_DOWN 1

// Its state, LID, GID, P_Key table or subnet manager.
#define IPOIB_EVENT_PORT_CHANGED 2

#define IPOIB_EVENT_REREGISTER 3

#define IPOIB_EVENT_QUEUE_FAILED 4

#define IPOIB_EVENT_GONE 5

// Success. Every error is negative.
#define IPOIB_OK 0

// An argument or a setting is not usable.
#define IPOIB_INVALID -1

// The device does not exist.
#define IPOIB_NOT_FOUND -2

// The process lacks a privilege.
#define IPOIB_DENIED -3

// A table, or the adapter, has no room.
#define IPOIB_EXHAUSTED -4

// The adapter was removed or has failed. Close the link.
#define IPOIB_GONE -5

// The link has no carrier, or the port is not ready. That may change by itself.
#define IPOIB_DOWN -6

// There is no frame, or no room for one. Poll, and try again.
#define IPOIB_AGAIN -7

// The frame was dropped, and counted.
#define IPOIB_DROPPED -8

// The pools' memory cannot be had or registered.
#define IPOIB_CANNOT_REGISTER -9

// The adapter cannot read the pools.
#define IPOIB_CANNOT_READ -10

// The adapter cannot write the pools.
#define IPOIB_CANNOT_WRITE -11

// The CPU and the adapter see different bytes.
#define IPOIB_NOT_COHERENT -12

// This build of the library cannot do that.
#define IPOIB_UNSUPPORTED -13

// A bug in the library. The link can only be closed.
#define IPOIB_PANICKED -14

// Anything else.
#define IPOIB_FAILED -15

// The deadline of a link that waits only for its adapter.
#define IPOIB_NEVER 9223372036854775807

// The memory that `ipoib_check_adapter` needs.
#define IPOIB_CHECK_MEMORY 270336

// An IPoIB interface that carries Ethernet frames.
typedef struct ipoib_link ipoib_link;

// A cause and its remedy, as a string. A longer one is cut short.
typedef struct ipoib_message {
  char text[512];
} ipoib_message;

// A link's settings. Start from `ipoib_default_config`, since later versions may add fields.
typedef struct ipoib_config {
  // 0 for the first in the port's table.
  uint16_t pkey;
  // All zeros for one that derives from the port.
  uint8_t mac[6];
  // The largest broadcast group that can be joined: 2048 or 4096.
  uint16_t max_mtu;
  uint32_t send_slots;
  uint32_t receive_slots;
  uint32_t max_peers;
  uint32_t max_groups;
  // Varies retry delays and hash tables. Give a random value where one is to be had.
  uint64_t seed;
} ipoib_config;

typedef struct ipoib_port_info {
  uint8_t gid[16];
  uint16_t lid;
  uint16_t sm_lid;
  // In bytes.
  uint16_t mtu;
  uint16_t pkey_count;
  uint32_t megabits;
  // One of `IPOIB_PORT_...`.
  uint8_t state;
} ipoib_port_info;

// The way to a port or a group.
typedef struct ipoib_path {
  uint8_t gid[16];
  uint32_t flow_label;
  uint16_t lid;
  uint8_t service_level;
  // As in `enum ibv_rate`.
  uint8_t rate;
  uint8_t traffic_class;
  uint8_t hop_limit;
  // Whether packets need a GRH.
  bool is_global;
} ipoib_path;

// A send or a receive. A receive's buffer has 40 bytes for a GRH, and then the payload.
typedef struct ipoib_work {
  // To be returned in its completion.
  uint64_t id;
  // The device's, and a multiple of only 4.
  uint64_t address;
  uint32_t length;
  // The rest is for a send.
  uint32_t queue;
  uint32_t address_handle;
  uint32_t remote_qpn;
  uint32_t remote_qkey;
} ipoib_work;

typedef struct ipoib_completion {
  uint64_t id;
  // One of `IPOIB_WORK_...`.
  int32_t status;
  // The rest is for `IPOIB_WORK_RECEIVED`. The length includes the 40 bytes.
  uint32_t length;
  uint32_t queue;
  uint32_t source_qpn;
  uint16_t source_lid;
  bool has_grh;
} ipoib_completion;

// An adapter of your own. The callbacks mean what the Rust traits `Adapter`, `Management` and `Cache`
// say, and docs/porting.md. Each gets `context` first. An `int` result is `IPOIB_OK` or an error.
typedef struct ipoib_adapter {
  void *context;
  // Comes first, with the most sends and receives that will be outstanding.
  int (*start)(void *context, uint32_t sends, uint32_t receives);
  // Comes last, if `start` succeeded. The device touches no memory after it.
  void (*stop)(void *context);
  // This one and `pkey` may also come before `start`.
  int (*port)(void *context, struct ipoib_port_info *info);
  int (*pkey)(void *context, uint16_t index, uint16_t *pkey);
  // `IPOIB_EXHAUSTED` if it has no further queue pair. One at a time is enough.
  int (*open_queue)(void *context,
                    uint16_t pkey_index,
                    uint32_t qkey,
                    uint32_t send_depth,
                    uint32_t *queue);
  int (*restart_queue)(void *context, uint32_t queue);
  void (*close_queue)(void *context, uint32_t queue);
  int (*create_address)(void *context, const struct ipoib_path *path, uint32_t *handle);
  void (*destroy_address)(void *context, uint32_t handle);
  // The group's GID has 16 bytes.
  int (*attach)(void *context, uint32_t queue, const uint8_t *gid, uint16_t lid);
  void (*detach)(void *context, uint32_t queue, const uint8_t *gid, uint16_t lid);
  // These two return false if the queue is full.
  bool (*post_send)(void *context, const struct ipoib_work *work);
  bool (*post_receive)(void *context, const struct ipoib_work *work);
  // Returns 1 with a completion, 0 with none, or an error.
  int (*poll)(void *context, struct ipoib_completion *completion);
  // Copies 256 bytes to queue pair 1, for the subnet administrator at `lid`.
  void (*send_mad)(void *context, uint16_t lid, const uint8_t *mad);
  // Copies the next answer's 256 bytes, and returns whether there was one.
  bool (*receive_mad)(void *context, uint8_t *mad);
  // This one and the rest may be null. It returns one of `IPOIB_EVENT_...`, and may name a queue.
  int (*poll_event)(void *context, uint32_t *queue);
  // Flushes the sends of a queue pair that is stuck.
  void (*stop_queue)(void *context, uint32_t queue);
  // Asks for an interrupt at the next completion, event or answer.
  void (*arm)(void *context);
  // Where DMA is not coherent, these two clean whole cache lines, and the third invalidates them.
  void (*before_send)(void *context, void *lines, size_t size);
  void (*before_receive)(void *context, void *lines, size_t size);
  void (*after_receive)(void *context, void *lines, size_t size);
} ipoib_adapter;

// Memory for the pools. It stays valid, and nothing else uses it, until the link is closed.
typedef struct ipoib_memory {
  // Aligned to 64 bytes for an adapter of your own, and to a page for a port.
  void *start;
  // At least `ipoib_memory_needed`.
  size_t size;
  // Where an adapter of your own finds `start`.
  uint64_t device_address;
} ipoib_memory;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Yours to define without an operating system, as are the next two. It returns null if there
// is no room. A link allocates when it is opened, and later only to describe a failure.
extern void *ipoib_board_allocate(size_t size, size_t alignment);

extern void ipoib_board_free(void *block);

// Called for a bug in the library, or when the heap has run out. It must not return.
extern void ipoib_board_panic(const char *message);

// A few words for an error number. The string is never freed.
const char *ipoib_error_text(int error);

// Does all that is due. The result is `IPOIB_OK` with carrier, and `IPOIB_DOWN` while the link
// waits for it. Any other is final: close the link.
int ipoib_poll(struct ipoib_link *link, int64_t now);

// Call it last before each sleep. It posts what was sent, and asks the adapter for a wake-up. Sleep
// until that or `deadline`, which is `now` if there is work already, and may be `IPOIB_NEVER`.
int ipoib_deadline(struct ipoib_link *link, int64_t now, int64_t *deadline);

// A port's descriptor, which is readable at a wake-up. An adapter of your own has none.
int ipoib_descriptor(const struct ipoib_link *link);

// Copies an Ethernet frame, without its checksum, into the send pool. It leaves with the next
// `ipoib_poll` or `ipoib_deadline`. The result may be `IPOIB_AGAIN` or `IPOIB_DROPPED`.
int ipoib_send(struct ipoib_link *link, const void *frame, size_t length);

// Copies the next Ethernet frame and returns its length, or else `IPOIB_AGAIN`. A frame has up to 14
// bytes more than the MTU. If that exceeds `size`, the frame is cut short but its length is not.
int ipoib_receive(struct ipoib_link *link,
                  void *buffer,
                  size_t size);

// Receives a multicast group, of 4 or 16 bytes in network order. A stack that sends IGMP or MLD
// reports need not call this.
int ipoib_join(struct ipoib_link *link, const void *group, size_t length);

// Undoes `ipoib_join`.
int ipoib_leave(struct ipoib_link *link, const void *group, size_t length);

// Tells the link one of the stack's IP addresses, to be announced whenever the link comes up.
int ipoib_add_address(struct ipoib_link *link, const void *address, size_t length);

// Undoes `ipoib_add_address`.
int ipoib_remove_address(struct ipoib_link *link, const void *address, size_t length);

// Writes the six bytes of the link's Ethernet address, which the stack must use as its own.
int ipoib_mac(struct ipoib_link *link, uint8_t *mac);

// The IP MTU. It can change whenever the link comes up.
int ipoib_mtu(struct ipoib_link *link);

// Writes "up", or why the link is not, with the remedy. The result is that of `ipoib_poll`.
int ipoib_state(struct ipoib_link *link, struct ipoib_message *state);

// Why the last frame was dropped, or the last group or address refused. The string lasts as long as
// the link, and changes with the next such call.
const char *ipoib_last_error(const struct ipoib_link *link);

// Writes how many packets were dropped for a reason of docs/troubleshooting.md, such as "no_path",
// or with a null `reason` for any.
int ipoib_dropped(struct ipoib_link *link, const char *reason, uint64_t *count);

// The smallest useful link: 85 KiB of pools, 32 peers and 16 groups, at an MTU of 2048.
struct ipoib_config ipoib_default_config(void);

// How many bytes of `ipoib_memory` a link with these settings needs, for a port or for an adapter
// of your own.
size_t ipoib_memory_needed(struct ipoib_config config, bool is_port);

// Opens a link on an adapter of your own, whose callbacks are copied. `why` may be null.
int ipoib_open_adapter(const struct ipoib_adapter *adapter,
                       const struct ipoib_memory *memory,
                       struct ipoib_config config,
                       int64_t now,
                       struct ipoib_link **link,
                       struct ipoib_message *why);

// Opens a link on a port of Linux's, such as "mlx5_0:1" or "soft". With a null `memory` the library
// maps its own. `why` may be null. Without an operating system this is `IPOIB_UNSUPPORTED`.
int ipoib_open_port(const char *device,
                    const struct ipoib_memory *memory,
                    struct ipoib_config config,
                    int64_t now,
                    struct ipoib_link **link,
                    struct ipoib_message *why);

// Stops the adapter and frees the link, which may be null.
void ipoib_close(struct ipoib_link *link);

// Runs the conformance suite on an adapter of your own, which it starts and stops for each check.
// `pause` waits about a millisecond, and `print` gets a line for each check. Both get the adapter's
// context, and may be null. The result is `IPOIB_FAILED` if a check failed.
int ipoib_check_adapter(const struct ipoib_adapter *adapter,
                        const struct ipoib_memory *memory,
                        void (*pause)(void *context),
                        void (*print)(void *context, const char *line));

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* IPOIB_H */

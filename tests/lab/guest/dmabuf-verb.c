// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * For LD_PRELOAD: the one verb that vib's borrowed provider, ipathverbs, lacks.
 * From libibverbs' command layer on, a registration takes its usual way.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

/* What libibverbs offers its providers. Their region begins with the public one. */
#define PROVIDER_REGION_SIZE (sizeof(struct ibv_mr) + 64)
int ibv_cmd_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
			  uint64_t iova, int fd, int access, struct ibv_mr *region);

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
				 uint64_t iova, int fd, int access)
{
	struct ibv_mr *region = calloc(1, PROVIDER_REGION_SIZE);
	int error = region ? ibv_cmd_reg_dmabuf_mr(pd, offset, length, iova, fd, access, region) : ENOMEM;

	if (!error)
		return region;
	free(region);
	errno = error;
	return NULL;
}

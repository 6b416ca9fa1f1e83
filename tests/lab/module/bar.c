// SPDX-License-Identifier: GPL-2.0 OR MIT
/* /dev/vib_bar: like a PCI BAR, it can be mapped but not pinned. */
#include <linux/miscdevice.h>
#include <linux/mm.h>
#include <linux/module.h>

#include "vib.h"

/* Every page of a mapping is this one. */
static struct page *page;

static vm_fault_t bar_fault(struct vm_fault *fault)
{
	return vmf_insert_pfn(fault->vma, fault->address, page_to_pfn(page));
}

static const struct vm_operations_struct bar_vm_ops = { .fault = bar_fault };

static int bar_mmap(struct file *file, struct vm_area_struct *vma)
{
	if (!(vma->vm_flags & VM_SHARED))
		return -EINVAL;
	vib_set_vm_flags(vma, VM_IO | VM_PFNMAP | VM_DONTEXPAND);
	vma->vm_ops = &bar_vm_ops;
	return 0;
}

static const struct file_operations bar_fops = { .owner = THIS_MODULE, .mmap = bar_mmap };

static struct miscdevice bar = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "vib_bar",
	.fops = &bar_fops,
};

int vib_bar_create(void)
{
	int err;

	page = alloc_page(GFP_KERNEL | __GFP_ZERO);
	if (!page)
		return -ENOMEM;
	err = misc_register(&bar);
	if (err) {
		__free_page(page);
		page = NULL;
	}
	return err;
}

void vib_bar_remove(void)
{
	if (!page)
		return;
	misc_deregister(&bar);
	__free_page(page);
}

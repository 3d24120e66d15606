// SPDX-License-Identifier: GPL-2.0
/* Exclusively opened block devices, which count their bios so that closing can wait for them. */
#include <linux/blkdev.h>
#include <linux/file.h>
#include <linux/module.h>
#include <linux/percpu-refcount.h>

#include "bindings.h"

struct rust_rdma_disk {
	struct file *file;
	struct block_device *bdev;
	struct module *owner;
	/* One reference for each bio, until its owner's end() has returned. */
	struct percpu_ref bios;
	struct completion idle;
	struct bio_set pool;
	struct list_head node;
	struct mutex stop_lock;
};

static LIST_HEAD(disks);
static DEFINE_MUTEX(disks_lock);

static void last_bio_ended(struct percpu_ref *bios)
{
	complete_all(&container_of(bios, struct rust_rdma_disk, bios)->idle);
}

/* Waits for the bios, and gives up the claim. Afterwards no reference can be had, so nothing uses bdev. */
static void stop(struct rust_rdma_disk *disk)
{
	guard(mutex)(&disk->stop_lock);
	if (!disk->file)
		return;
	percpu_ref_kill(&disk->bios);
	wait_for_completion_io(&disk->idle);
	/* This gives up the claim now, where fput() would leave it to a work item. */
	bdev_fput(disk->file);
	disk->file = NULL;
	bioset_exit(&disk->pool);
}

/* The callbacks are the owner's code, so they must end before it goes, even if it has leaked the disk. */
static int module_changed(struct notifier_block *block, unsigned long state, void *module)
{
	struct rust_rdma_disk *disk;

	if (state != MODULE_STATE_GOING)
		return NOTIFY_DONE;
	guard(mutex)(&disks_lock);
	list_for_each_entry(disk, &disks, node)
		if (disk->owner == module)
			stop(disk);
	return NOTIFY_DONE;
}

/* Last, so that the library has dropped the module's handlers, and with them their disks. */
static struct notifier_block unloading = { .notifier_call = module_changed, .priority = INT_MIN };

int rust_rdma_disks_init(void)
{
	return register_module_notifier(&unloading);
}

void rust_rdma_disks_exit(void)
{
	unregister_module_notifier(&unloading);
}

/* As bdev_file_open_by_path(), which keeps a read-only device claimed for a while after refusing it. */
static struct file *claim(const char *path, bool is_writable, void *holder)
{
	struct file *file;
	dev_t dev;
	int err;

	err = lookup_bdev(path, &dev);
	if (err)
		return ERR_PTR(err);
	file = bdev_file_open_by_dev(dev, BLK_OPEN_READ | (is_writable ? BLK_OPEN_WRITE : 0), holder, NULL);
	if (IS_ERR(file) || !is_writable || !bdev_read_only(file_bdev(file)))
		return file;
	bdev_fput(file);
	return ERR_PTR(-EACCES);
}

struct rust_rdma_disk *rust_rdma_disk_open(const char *path, bool is_writable, struct module *owner)
{
	struct rust_rdma_disk *disk = kzalloc(sizeof(*disk), GFP_KERNEL);
	int err;

	if (!disk)
		return ERR_PTR(-ENOMEM);
	disk->owner = owner;
	init_completion(&disk->idle);
	mutex_init(&disk->stop_lock);
	err = percpu_ref_init(&disk->bios, last_bio_ended, 0, GFP_KERNEL);
	if (err)
		goto free;
	err = bioset_init(&disk->pool, BIO_POOL_SIZE, RUST_RDMA_BIO_PAD, BIOSET_NEED_BVECS | BIOSET_PERCPU_CACHE);
	if (err)
		goto exit_ref;
	disk->file = claim(path, is_writable, disk);
	err = PTR_ERR_OR_ZERO(disk->file);
	if (err)
		goto exit_pool;
	disk->bdev = file_bdev(disk->file);
	scoped_guard(mutex, &disks_lock)
		list_add(&disk->node, &disks);
	return disk;

exit_pool:
	bioset_exit(&disk->pool);
exit_ref:
	percpu_ref_exit(&disk->bios);
free:
	kfree(disk);
	return ERR_PTR(err);
}

void rust_rdma_disk_close(struct rust_rdma_disk *disk)
{
	stop(disk);
	scoped_guard(mutex, &disks_lock)
		list_del(&disk->node);
	percpu_ref_exit(&disk->bios);
	kfree(disk);
}

void rust_rdma_disk_limits(struct rust_rdma_disk *disk, u32 *block_size, u32 *dma_mask)
{
	*block_size = bdev_logical_block_size(disk->bdev);
	*dma_mask = bdev_dma_alignment(disk->bdev);
}

u64 rust_rdma_disk_size(struct rust_rdma_disk *disk)
{
	u64 size;

	if (!percpu_ref_tryget_live(&disk->bios))
		return 0;
	size = bdev_nr_bytes(disk->bdev);
	percpu_ref_put(&disk->bios);
	return size;
}

static void bio_ended(struct bio *bio)
{
	struct rust_rdma_bio_owner *owner = bio->bi_private;
	struct rust_rdma_disk *disk = owner->disk;

	owner->end(owner, blk_status_to_errno(bio->bi_status));
	bio_put(bio);
	percpu_ref_put(&disk->bios);
}

/*
 * Allocates an empty bio, behind RUST_RDMA_BIO_PAD bytes for its owner. The caller must set end(), and submit
 * the bio. Returns NULL once the disk has stopped.
 */
struct rust_rdma_bio_owner *rust_rdma_disk_bio(struct rust_rdma_disk *disk, blk_opf_t flags, u64 offset,
					       u16 segments)
{
	struct rust_rdma_bio_owner *owner;
	struct bio *bio;

	if (!percpu_ref_tryget_live(&disk->bios))
		return NULL;
	/* This waits for its mempool, and cannot fail. */
	bio = bio_alloc_bioset(disk->bdev, segments, flags | REQ_ALLOC_CACHE, GFP_NOIO, &disk->pool);
	owner = (void *)bio - RUST_RDMA_BIO_PAD;
	bio->bi_iter.bi_sector = offset >> SECTOR_SHIFT;
	bio->bi_private = owner;
	bio->bi_end_io = bio_ended;
	owner->disk = disk;
	owner->bio = bio;
	return owner;
}

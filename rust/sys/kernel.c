// SPDX-License-Identifier: GPL-2.0
/* Shims for core kernel macros and inline functions. */
#include <linux/memcontrol.h>
#include <linux/namei.h>
#include <linux/sched/mm.h>

#include "bindings.h"

void rust_rdma_spin_lock_bh(spinlock_t *lock)
{
	spin_lock_bh(lock);
}

void rust_rdma_spin_unlock_bh(spinlock_t *lock)
{
	spin_unlock_bh(lock);
}

bool rust_rdma_spin_trylock_bh(spinlock_t *lock)
{
	return spin_trylock_bh(lock);
}

/* Whether might_sleep() would warn. Without CONFIG_PREEMPT_COUNT, a plain spin lock is not detected. */
bool rust_rdma_in_atomic_context(void)
{
	return in_interrupt() || preempt_count() || irqs_disabled() || rcu_preempt_depth();
}

/* spin_unlock_bh() may run softirqs, which enables interrupts. On PREEMPT_RT the lock also sleeps. */
bool rust_rdma_may_lock_bh(void)
{
	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		return preemptible();
	return !in_hardirq() && !irqs_disabled();
}

/*
 * The tasks that are in a queue pair's handler on this CPU; for a softirq, the interrupted task. The
 * queue pair's lock keeps each on its CPU. There can be several only on PREEMPT_RT, where that lock does
 * not disable preemption.
 */
static DEFINE_PER_CPU(struct hlist_head, handlers);

bool rust_rdma_may_enter_handler(void)
{
	struct rust_rdma_handler_mark *mark;

	if (!rust_rdma_may_lock_bh())
		return false;
	if (!this_cpu_read(handlers.first))
		return true;
	guard(preempt)();
	hlist_for_each_entry(mark, this_cpu_ptr(&handlers), node)
		if (mark->task == current)
			return false;
	return true;
}

void rust_rdma_handler_enter(struct rust_rdma_handler_mark *mark)
{
	mark->task = current;
	preempt_disable_nested();
	hlist_add_head(&mark->node, this_cpu_ptr(&handlers));
	preempt_enable_nested();
}

void rust_rdma_handler_exit(struct rust_rdma_handler_mark *mark)
{
	preempt_disable_nested();
	__hlist_del(&mark->node);
	preempt_enable_nested();
}

void rust_rdma_ratelimit_init(struct ratelimit_state *state, int burst)
{
	ratelimit_state_init(state, DEFAULT_RATELIMIT_INTERVAL, burst);
}

/* As in the kernel crate, these two skip the hardened usercopy check: the caller passes a slice. */
size_t rust_rdma_copy_from_iter_nofault(void *to, size_t len, struct iov_iter *from)
{
	guard(pagefault)();
	return _copy_from_iter(to, len, from);
}

size_t rust_rdma_copy_to_iter_nofault(const void *from, size_t len, struct iov_iter *to)
{
	guard(pagefault)();
	return _copy_to_iter(from, len, to);
}

bool rust_rdma_within_module(unsigned long address, const struct module *module)
{
	return within_module(address, module);
}

/* Fails instead of calling the OOM killer. The kernel crate's allocators lack __GFP_RETRY_MAYFAIL. */
void *rust_rdma_kzalloc_mayfail(size_t size)
{
	return kzalloc(size, GFP_KERNEL | __GFP_RETRY_MAYFAIL | __GFP_NOWARN);
}

/* Names a device's node /dev/<class>/<device>. */
char *rust_rdma_class_devnode(const struct device *device, umode_t *mode)
{
	return kasprintf(GFP_KERNEL, "%s/%s", device->class->name, dev_name(device));
}

void rust_rdma_timer_setup(struct timer_list *timer, void (*expired)(struct timer_list *))
{
	timer_setup(timer, expired, 0);
}

void rust_rdma_timer_arm(struct timer_list *timer, unsigned int ms)
{
	mod_timer(timer, jiffies + msecs_to_jiffies(ms));
}

/* Whether show and store sit in a union or a struct depends on the configuration. */
void rust_rdma_device_attr_init(struct device_attribute *attr,
				ssize_t (*show)(struct device *, struct device_attribute *, char *),
				ssize_t (*store)(struct device *, struct device_attribute *, const char *, size_t))
{
	sysfs_attr_init(&attr->attr);
	attr->show = show;
	attr->store = store;
}

void rust_rdma_kobj_attr_init(struct kobj_attribute *attr,
			      ssize_t (*show)(struct kobject *, struct kobj_attribute *, char *),
			      ssize_t (*store)(struct kobject *, struct kobj_attribute *, const char *, size_t))
{
	sysfs_attr_init(&attr->attr);
	attr->show = show;
	attr->store = store;
}

void rust_rdma_sg_set_dma(struct scatterlist *sg, dma_addr_t address, unsigned int len)
{
	sg_dma_address(sg) = address;
	sg_dma_len(sg) = len;
}

void rust_rdma_sg_get_dma(const struct scatterlist *sg, struct ib_sge *out)
{
	out->addr = sg_dma_address(sg);
	out->length = sg_dma_len(sg);
}

void rust_rdma_sg_set_page(struct scatterlist *sg, struct page *page, unsigned int len, unsigned int offset)
{
	sg_set_page(sg, page, len, offset);
}

struct page *rust_rdma_virt_to_page(const void *address)
{
	return virt_to_page(address);
}

/* It has the flags of ib_core's completion workqueue, so the thread that polls a CQ runs its items next. */
struct workqueue_struct *rust_rdma_alloc_reclaim_workqueue(const char *name)
{
	return alloc_workqueue("%s", WQ_MEM_RECLAIM | WQ_HIGHPRI | WQ_PERCPU, 0, name);
}

unsigned int rust_rdma_memalloc_noio_save(void)
{
	return memalloc_noio_save();
}

void rust_rdma_memalloc_noio_restore(unsigned int flags)
{
	memalloc_noio_restore(flags);
}

/*
 * What wait() will report, or -1 if the process goes on. The thread's own state would not do: in a killed
 * process, io_uring's threads close files before they start to exit, and then exit with 0.
 */
int rust_rdma_process_exit_code(struct task_struct *task)
{
	struct signal_struct *signal = task->signal;

	if (READ_ONCE(signal->flags) & SIGNAL_GROUP_EXIT)
		return READ_ONCE(signal->group_exit_code);
	return task == current && task->flags & PF_EXITING ? task->exit_code : -1;
}

bool rust_rdma_terminating_signal_pending(void)
{
	sigset_t pending;

	/* An interrupt can find a task that has been released, and has no handlers any more. */
	if (!in_task() || current->exit_state)
		return false;
	guard(spinlock_irqsave)(&current->sighand->siglock);
	sigorsets(&pending, &current->pending.signal, &current->signal->shared_pending.signal);
	sigandnsets(&pending, &pending, &current->blocked);
	sigdelsetmask(&pending, SIG_KERNEL_STOP_MASK | SIG_KERNEL_IGNORE_MASK);
	return !sigisemptyset(&pending);
}

/* "Unsafe", because exec closes files with locks held. That does not keep the task from freezing. */
void rust_rdma_msleep_killable_freezable(unsigned int ms)
{
	set_current_state(TASK_KILLABLE | TASK_NOLOAD | TASK_FREEZABLE_UNSAFE);
	schedule_timeout(msecs_to_jiffies(ms));
}

unsigned long rust_rdma_file_count(struct file *file)
{
	return file_count(file);
}

/* Whether something other than the character device "number" has taken the name "path". */
bool rust_rdma_path_is_taken(const char *name, dev_t number)
{
	struct inode *inode;
	struct path path;
	bool taken;
	int err;

	/* An exiting task gives up its root before its last files are released. */
	if (!current->fs)
		return false;
	err = kern_path(name, 0, &path);
	if (err)
		return err == -ENOTDIR;
	inode = d_inode(path.dentry);
	taken = !S_ISCHR(inode->i_mode) || inode->i_rdev != number;
	path_put(&path);
	return taken;
}

void *rust_rdma_memcg_get_current(void)
{
	return get_mem_cgroup_from_mm(current->mm);
}

void rust_rdma_memcg_get(void *memcg)
{
	/* This cannot fail, since the caller has a reference. */
	mem_cgroup_tryget(memcg);
}

void rust_rdma_memcg_put(void *memcg)
{
	mem_cgroup_put(memcg);
}

void *rust_rdma_set_active_memcg(void *memcg)
{
	return set_active_memcg(memcg);
}

unsigned long rust_rdma_total_ram(void)
{
	return totalram_pages() << PAGE_SHIFT;
}

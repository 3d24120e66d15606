// SPDX-License-Identifier: GPL-2.0
/* What the driver needs from C macros and inline functions. shim.rs documents each function. */
#include <linux/bug.h>
#include <linux/crc32.h>
#include <linux/dma-mapping.h>
#include <linux/etherdevice.h>
#include <linux/if_arp.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/netdevice.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/swiotlb.h>

struct softhca_cable_ops {
	void (*receive)(const void *context, u16 type, const u8 *data, size_t len);
	void (*link_changed)(const void *context, bool up, unsigned int mtu);
};

struct softhca_cable {
	struct packet_type types[2];
	struct notifier_block notifier;
	const struct softhca_cable_ops *ops;
	const void *context;
	/* The cable holds no reference to the netdev, which can be unregistered at any time. */
	int ifindex;
};

struct softhca_bounce_pool {
	u64 address;
	u8 *memory;
	size_t len;
};

int softhca_find_netdev(const char *name, u8 *mac);
struct softhca_cable *softhca_cable_open(int ifindex, u16 type0, u16 type1,
					 const struct softhca_cable_ops *ops, const void *context);
void softhca_cable_close(struct softhca_cable *cable);
bool softhca_cable_send(int ifindex, u16 type, const u8 *data, size_t len);
u32 softhca_crc32(u32 crc, const u8 *data, size_t len);
int softhca_enable_dma(struct device *device, struct softhca_bounce_pool *pool);
bool softhca_is_memory(u64 address);
struct mm_struct *softhca_charge(size_t pages);
void softhca_uncharge(struct mm_struct *mm, size_t pages);
int softhca_pin_pages(unsigned long start, int count, bool writable, void **addresses);
void softhca_unpin_page(void *address, bool writable);
void softhca_bh_disable(void);
void softhca_bh_enable(void);
void softhca_warn(void);
extern unsigned int softhca_fail_verb, softhca_fail_post;

unsigned int softhca_fail_verb;
module_param_named(fail_verb, softhca_fail_verb, uint, 0644);
MODULE_PARM_DESC(fail_verb, "Fail the Nth call from now that creates, sets up or destroys a PD, CQ, SRQ, QP or MR, or destroys an AH. Counts down. Default 0: none");

unsigned int softhca_fail_post;
module_param_named(fail_post, softhca_fail_post, uint, 0644);
MODULE_PARM_DESC(fail_post, "Refuse the Nth work request from now. Counts down. Default 0: none");

int softhca_find_netdev(const char *name, u8 *mac)
{
	struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_name_rcu(&init_net, name);
	if (!netdev || netdev->type != ARPHRD_ETHER)
		return -ENODEV;
	memcpy(mac, netdev->dev_addr, ETH_ALEN);
	return netdev->ifindex;
}

static int cable_receive(struct sk_buff *skb, struct net_device *netdev, struct packet_type *type,
			 struct net_device *origin)
{
	struct softhca_cable *cable = type->af_packet_priv;

	if (netdev->ifindex == cable->ifindex && net_eq(dev_net(netdev), &init_net)) {
		skb = skb_share_check(skb, GFP_ATOMIC);
		if (skb && !skb_linearize(skb))
			cable->ops->receive(cable->context, ntohs(type->type), skb->data, skb->len);
	}
	consume_skb(skb);
	return NET_RX_SUCCESS;
}

static int cable_event(struct notifier_block *notifier, unsigned long event, void *info)
{
	struct softhca_cable *cable = container_of(notifier, struct softhca_cable, notifier);
	struct net_device *netdev = netdev_notifier_info_to_dev(info);
	bool up = event != NETDEV_UNREGISTER && netif_running(netdev) && netif_carrier_ok(netdev);

	if (netdev->ifindex == cable->ifindex)
		cable->ops->link_changed(cable->context, up, netdev->mtu);
	return NOTIFY_DONE;
}

struct softhca_cable *softhca_cable_open(int ifindex, u16 type0, u16 type1,
					 const struct softhca_cable_ops *ops, const void *context)
{
	struct softhca_cable *cable = kzalloc_obj(*cable);
	int error;

	if (!cable)
		return ERR_PTR(-ENOMEM);
	cable->ifindex = ifindex;
	cable->ops = ops;
	cable->context = context;
	cable->notifier.notifier_call = cable_event;
	error = register_netdevice_notifier_net(&init_net, &cable->notifier);
	if (error) {
		kfree(cable);
		return ERR_PTR(error);
	}
	for (int i = 0; i < ARRAY_SIZE(cable->types); i++) {
		cable->types[i].type = htons(i ? type1 : type0);
		cable->types[i].func = cable_receive;
		cable->types[i].af_packet_priv = cable;
		dev_add_pack(&cable->types[i]);
	}
	return cable;
}

void softhca_cable_close(struct softhca_cable *cable)
{
	for (int i = 0; i < ARRAY_SIZE(cable->types); i++)
		__dev_remove_pack(&cable->types[i]);
	synchronize_net();
	unregister_netdevice_notifier_net(&init_net, &cable->notifier);
	kfree(cable);
}

bool softhca_cable_send(int ifindex, u16 type, const u8 *data, size_t len)
{
	struct net_device *netdev;
	struct sk_buff *skb;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(&init_net, ifindex);
	if (!netdev || len > READ_ONCE(netdev->mtu))
		return false;
	skb = alloc_skb(LL_RESERVED_SPACE(netdev) + len + netdev->needed_tailroom, GFP_ATOMIC | __GFP_NOWARN);
	if (!skb)
		return false;
	skb_reserve(skb, LL_RESERVED_SPACE(netdev));
	skb_reset_network_header(skb);
	skb_put_data(skb, data, len);
	skb->dev = netdev;
	skb->protocol = htons(type);
	eth_header(skb, netdev, type, netdev->broadcast, NULL, len);
	return dev_queue_xmit(skb) == NET_XMIT_SUCCESS;
}

u32 softhca_crc32(u32 crc, const u8 *data, size_t len)
{
	return crc32_le(crc, data, len);
}

int softhca_enable_dma(struct device *device, struct softhca_bounce_pool *pool)
{
#ifdef CONFIG_SWIOTLB
	const struct io_tlb_pool *bounce;

	if (!is_swiotlb_force_bounce(device) || !device->dma_io_tlb_mem->nslabs)
		return -ENODEV;
	/* A faux device has no IOMMU and no bus offset, so its DMA addresses are physical. */
	bounce = &device->dma_io_tlb_mem->defpool;
	*pool = (struct softhca_bounce_pool){ bounce->start, bounce->vaddr, bounce->end - bounce->start };

	device->dma_parms = devm_kzalloc(device, sizeof(*device->dma_parms), GFP_KERNEL);
	if (!device->dma_parms)
		return -ENOMEM;
	dma_set_max_seg_size(device, UINT_MAX);
	/* A bounce buffer must keep the offset within the page, or a region's page list would have gaps. */
	dma_set_min_align_mask(device, PAGE_SIZE - 1);
	/* The adapter's accesses are CPU accesses, so they are cache-coherent. */
	dev_set_dma_coherent(device);
	return dma_coerce_mask_and_coherent(device, DMA_BIT_MASK(64));
#else
	return -ENODEV;
#endif
}

bool softhca_is_memory(u64 address)
{
	return address == (uintptr_t)address && virt_addr_valid((void *)(uintptr_t)address);
}

struct mm_struct *softhca_charge(size_t pages)
{
	struct mm_struct *mm = current->mm;
	u64 pinned;

	if (!mm)
		return NULL;
	pinned = atomic64_add_return(pages, &mm->pinned_vm);
	if (pinned > rlimit(RLIMIT_MEMLOCK) >> PAGE_SHIFT && !capable(CAP_IPC_LOCK)) {
		atomic64_sub(pages, &mm->pinned_vm);
		return NULL;
	}
	mmgrab(mm);
	return mm;
}

void softhca_uncharge(struct mm_struct *mm, size_t pages)
{
	atomic64_sub(pages, &mm->pinned_vm);
	mmdrop(mm);
}

int softhca_pin_pages(unsigned long start, int count, bool writable, void **addresses)
{
	struct page **pages = (struct page **)addresses;

	if (IS_ENABLED(CONFIG_HIGHMEM))
		return -EOPNOTSUPP;
	cond_resched();
	count = pin_user_pages_fast(start, count, FOLL_LONGTERM | (writable ? FOLL_WRITE : 0), pages);
	for (int i = 0; i < count; i++)
		addresses[i] = page_address(pages[i]);
	return count;
}

void softhca_unpin_page(void *address, bool writable)
{
	struct page *page = virt_to_page(address);

	cond_resched();
	unpin_user_pages_dirty_lock(&page, 1, writable);
}

void softhca_bh_disable(void)
{
	local_bh_disable();
}

void softhca_bh_enable(void)
{
	local_bh_enable();
}

void softhca_warn(void)
{
	WARN_ON(1);
}

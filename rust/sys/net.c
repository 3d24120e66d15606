// SPDX-License-Identifier: GPL-2.0
/* Shims for the network stack, whose struct net_device is opaque to Rust. */
#include "bindings.h"

#include <linux/bitfield.h>
#include <linux/if_vlan.h>
#include <linux/inetdevice.h>
#include <linux/nsproxy.h>
#include <net/addrconf.h>
#include <net/inet6_hashtables.h>
#include <net/ip6_route.h>
#include <net/route.h>
#include <net/sch_generic.h>
#include <net/tcp.h>

bool rust_rdma_in_initial_netns(void)
{
	return current->nsproxy && net_eq(current->nsproxy->net_ns, &init_net);
}

/* Fails for a netdev outside the initial namespace. A concurrent rename can garble the copied name. */
static bool describe(const struct net_device *netdev, struct rust_rdma_netdev *out)
{
	if (IS_ERR_OR_NULL(netdev) || !net_eq(dev_net_rcu(netdev), &init_net))
		return false;
	memcpy(out->name, netdev->name, IFNAMSIZ);
	out->ifindex = READ_ONCE(netdev->ifindex);
	out->roce_mtu = iboe_get_mtu(READ_ONCE(netdev->mtu));
	if (netdev->type == ARPHRD_INFINIBAND) {
		/* The hardware address ends with the port's GUID, and the broadcast address has the P_Key. */
		out->ipoib_guid = get_unaligned_be64(netdev->dev_addr + 12);
		out->ipoib_pkey = get_unaligned_be16(netdev->broadcast + 8);
	}
	return true;
}

bool rust_rdma_netdev_by_name(const char *name, struct rust_rdma_netdev *out)
{
	guard(rcu)();
	return describe(dev_get_by_name_rcu(&init_net, name), out);
}

bool rust_rdma_netdev_by_index(int ifindex, struct rust_rdma_netdev *out)
{
	guard(rcu)();
	return describe(dev_get_by_index_rcu(&init_net, ifindex), out);
}

bool rust_rdma_netdev_of_gid(const struct ib_gid_attr *gid, struct rust_rdma_netdev *out)
{
	guard(rcu)();
	return describe(rdma_read_gid_attr_ndev_rcu(gid), out);
}

bool rust_rdma_port_netdev_is_foreign(struct ib_device *device, u32 port)
{
	struct net_device *netdev = ib_device_get_netdev(device, port);
	bool is_foreign;

	if (!netdev)
		return false;
	scoped_guard(rcu)
		is_foreign = !net_eq(dev_net_rcu(netdev), &init_net);
	dev_put(netdev);
	return is_foreign;
}

static struct dst_entry *route4(struct net_device *netdev, __be32 from, __be32 to)
{
	struct flowi4 flow = { .flowi4_oif = netdev->ifindex, .flowi4_proto = IPPROTO_UDP, .saddr = from, .daddr = to };
	struct rtable *route;

	/* A removed address stays in the GID table for a while, so check the netdev itself. */
	if (inet_addr_type_dev_table(&init_net, netdev, from) != RTN_LOCAL)
		return ERR_PTR(-EADDRNOTAVAIL);
	route = ip_route_output_key(&init_net, &flow);
	return IS_ERR(route) ? ERR_PTR(-EHOSTUNREACH) : &route->dst;
}

static struct dst_entry *route6(struct net_device *netdev, const struct in6_addr *from, const struct in6_addr *to)
{
	struct flowi6 flow = { .flowi6_oif = netdev->ifindex, .flowi6_proto = IPPROTO_UDP, .saddr = *from, .daddr = *to };
	struct dst_entry *route;

	if (!IS_ENABLED(CONFIG_IPV6) || !ipv6_mod_enabled())
		return ERR_PTR(-EHOSTUNREACH);
	route = ip6_route_output(&init_net, NULL, &flow);
	if (!route->error)
		return route;
	dst_release(route);
	return ERR_PTR(-EHOSTUNREACH);
}

/*
 * Returns the largest enum ib_mtu that fits the route from the RoCE GID @source to @dgid. If the
 * network stack would refuse a packet, returns -ENETDOWN, -EADDRNOTAVAIL or -EHOSTUNREACH.
 */
int rust_rdma_roce_route_mtu(const struct ib_gid_attr *source, const union ib_gid *dgid)
{
	const struct in6_addr *from = (const void *)&source->gid, *to = (const void *)dgid;
	struct net_device *netdev;
	struct dst_entry *route;
	unsigned int mtu;

	guard(rcu)();
	netdev = rdma_read_gid_attr_ndev_rcu(source);
	if (IS_ERR(netdev) || !net_eq(dev_net_rcu(netdev), &init_net))
		return -EADDRNOTAVAIL;
	/* The qdiscs are activated up to a second after the carrier comes on. */
	if (!netif_running(netdev) || !netif_carrier_ok(netdev) || qdisc_tx_is_noop(netdev))
		return -ENETDOWN;
	route = ipv6_addr_v4mapped(from) ? route4(netdev, from->s6_addr32[3], to->s6_addr32[3]) :
					   route6(netdev, from, to);
	if (IS_ERR(route))
		return PTR_ERR(route);
	mtu = min(dst_mtu(route), READ_ONCE(netdev->mtu));
	dst_release(route);
	return max_t(int, iboe_get_mtu(mtu), IB_MTU_256);
}

/* rust_rdma_roce_route_mtu() for the route of an ID on a RoCE port, or 0 if it has no route yet. */
int rust_rdma_cma_roce_route(const struct rdma_cm_id *id)
{
	const struct ib_gid_attr *source = id->route.addr.dev_addr.sgid_attr;

	return source && id->route.path_rec ? rust_rdma_roce_route_mtu(source, &id->route.path_rec->dgid) : 0;
}

/* The TCP socket between the addresses of @id, with a reference, or NULL. */
static struct sock *socket_of(const struct rdma_cm_id *id)
{
	const struct rdma_addr *addr = &id->route.addr;
	const struct sockaddr_in *own = (void *)&addr->src_addr, *peer = (void *)&addr->dst_addr;
	int ifindex = addr->dev_addr.bound_dev_if;

	guard(rcu)();
#if IS_ENABLED(CONFIG_IPV6)
	if (own->sin_family == AF_INET6) {
		const struct sockaddr_in6 *own6 = (void *)own, *peer6 = (void *)peer;

		return __inet6_lookup_established(&init_net, &peer6->sin6_addr, peer6->sin6_port,
						  &own6->sin6_addr, ntohs(own6->sin6_port), ifindex, 0);
	}
#endif
	return inet_lookup_established(&init_net, peer->sin_addr.s_addr, peer->sin_port,
				       own->sin_addr.s_addr, own->sin_port, ifindex);
}

/*
 * Tells Soft-iWARP of any data that waits in the socket of a connected ID, as TCP did when it arrived.
 * Returns how many bytes the peer has sent in all, or 0 if the socket is gone.
 */
u64 rust_rdma_cma_read_socket(const struct rdma_cm_id *id)
{
	struct sock *sk = socket_of(id);
	u64 received = 0;

	if (!sk)
		return 0;
	if (sk_fullsock(sk)) {
		lock_sock(sk);
		if (tcp_inq(sk) > 0)
			READ_ONCE(sk->sk_data_ready)(sk);
		received = tcp_sk(sk)->bytes_received;
		release_sock(sk);
	}
	sock_gen_put(sk);
	return received;
}

/* Starts or stops notifying @block of IP addresses that are added or removed. IPv6 calls it atomically. */
void rust_rdma_address_notifier(struct notifier_block *block, bool is_ipv6, bool is_on)
{
	if (is_ipv6)
		(is_on ? register_inet6addr_notifier : unregister_inet6addr_notifier)(block);
	else
		(is_on ? register_inetaddr_notifier : unregister_inetaddr_notifier)(block);
}

void rust_rdma_rdma_gid2ip(struct sockaddr *out, const union ib_gid *gid)
{
	rdma_gid2ip(out, gid);
}

static bool source4(int ifindex, __be32 to, struct in6_addr *from)
{
	struct flowi4 flow = { .flowi4_oif = ifindex, .daddr = to };
	struct rtable *route = ip_route_output_key(&init_net, &flow);

	if (IS_ERR(route))
		return false;
	ip_rt_put(route);
	ipv6_addr_set_v4mapped(flow.saddr, from);
	return true;
}

static bool source6(int ifindex, const struct in6_addr *to, struct in6_addr *from)
{
	struct flowi6 flow = { .flowi6_oif = ifindex, .daddr = *to };
	struct dst_entry *route = ip6_dst_lookup_flow(&init_net, NULL, &flow, NULL);
	bool stays;

	if (IS_ERR(route))
		return false;
	dst_release(route);
	*from = flow.saddr;
	if (!ifindex)
		return true;
	/* With a source address, IPv6 takes the interface only as a preference. */
	route = ip6_dst_lookup_flow(&init_net, NULL, &flow, NULL);
	if (IS_ERR(route))
		return false;
	scoped_guard(rcu)
		stays = dst_dev_rcu(route)->ifindex == ifindex;
	dst_release(route);
	return stays;
}

/*
 * The source address that a socket bound to @ifindex, or to none, would get for @peer. Fails if there is
 * none, or if the route from that address leaves through another interface.
 */
bool rust_rdma_ip_source(int ifindex, const union ib_gid *peer, union ib_gid *out)
{
	const struct in6_addr *to = (const void *)peer;

	return ipv6_addr_v4mapped(to) ? source4(ifindex, to->s6_addr32[3], (void *)out) :
					source6(ifindex, to, (void *)out);
}

/* The service level that rdma_cm would choose. It keeps its own function for that private. */
u8 rust_rdma_tos_to_sl(int ifindex, u8 tos)
{
	u32 priority = rt_tos2priority(tos);
	struct net_device *netdev;

	guard(rcu)();
	netdev = dev_get_by_index_rcu(&init_net, ifindex);
	if (!netdev)
		return 0;
	/* A bond or the like follows its first member. */
	if (!is_vlan_dev(netdev)) {
		struct list_head *lower = &netdev->adj_list.lower;

		netdev = netdev_next_lower_dev_rcu(netdev, &lower) ?: netdev;
	}
	if (is_vlan_dev(netdev)) {
		/* Traffic classes on the device below take precedence over the VLAN's own map. */
		if (!netdev_get_num_tc(vlan_dev_real_dev(netdev)))
			return FIELD_GET(VLAN_PRIO_MASK, vlan_dev_get_egress_qos_mask(netdev, priority));
		netdev = vlan_dev_real_dev(netdev);
	}
	return netdev_get_num_tc(netdev) ? netdev_get_prio_tc_map(netdev, priority) : 0;
}

/* The index of the interface that has @address, or 0. With @ifindex, IPv6 looks only there. */
int rust_rdma_ip_interface(const union ib_gid *address, int ifindex)
{
	const struct in6_addr *ip = (const void *)address;
	struct net_device *netdev = NULL;

	guard(rcu)();
	if (ipv6_addr_v4mapped(ip)) {
		netdev = __ip_dev_find(&init_net, ip->s6_addr32[3], false);
	} else if (IS_ENABLED(CONFIG_IPV6) && ipv6_mod_enabled()) {
		struct net_device *scope = ifindex ? dev_get_by_index_rcu(&init_net, ifindex) : NULL;

		if (scope || !ifindex)
			netdev = ipv6_dev_find(&init_net, ip, scope);
	}
	return netdev ? netdev->ifindex : 0;
}

bool rust_rdma_may_bind_port(u16 port)
{
	return !inet_port_requires_bind_service(&init_net, port) || capable(CAP_NET_BIND_SERVICE);
}

void rust_rdma_local_port_range(int *low, int *high)
{
	inet_get_local_port_range(&init_net, low, high);
}

// SPDX-License-Identifier: GPL-2.0
/* Soft-RoCE has only RoCE v2. That takes SMC-Rv2, which needs an enterprise ID, set by generic netlink. */

#include "driver.h"

#include <linux/genetlink.h>
#include <linux/smc.h>

struct request {
	struct nlmsghdr header;
	struct genlmsghdr generic;
	char attributes[1024];
};

static struct request request(int family, int command)
{
	return (struct request){ { NLMSG_LENGTH(GENL_HDRLEN), family, NLM_F_REQUEST | NLM_F_ACK }, { command, 1 } };
}

static void add_text(struct request *request, int type, const char *text)
{
	struct nlattr *attribute = (void *)request + request->header.nlmsg_len;

	*attribute = (struct nlattr){ NLA_HDRLEN + strlen(text) + 1, type };
	strcpy((char *)attribute + NLA_HDRLEN, text);
	request->header.nlmsg_len += NLA_ALIGN(attribute->nla_len);
}

/* Replaces the request with the first answer. */
static void ask(struct request *request, const char *what)
{
	int fd = must(socket(AF_NETLINK, SOCK_RAW, NETLINK_GENERIC), "a netlink socket");
	struct nlmsgerr *result = NLMSG_DATA(&request->header);

	must(send(fd, request, request->header.nlmsg_len, 0), what);
	must(recv(fd, request, sizeof(*request), 0), what);
	if (request->header.nlmsg_type == NLMSG_ERROR && result->error)
		errx(1, "%s: %s", what, strerror(-result->error));
	close(fd);
}

static int family_called(const char *name)
{
	struct request answer = request(GENL_ID_CTRL, CTRL_CMD_GETFAMILY);

	add_text(&answer, CTRL_ATTR_FAMILY_NAME, name);
	ask(&answer, name);
	for (struct nlattr *attribute = (void *)answer.attributes; attribute->nla_len;
	     attribute = (void *)attribute + NLA_ALIGN(attribute->nla_len))
		if (attribute->nla_type == CTRL_ATTR_FAMILY_ID)
			return *(uint16_t *)(attribute + 1);
	errx(1, "%s has no number", name);
}

void allow_smc(void)
{
	struct request addition = request(family_called(SMC_GENL_FAMILY_NAME), SMC_NETLINK_ADD_UEID);
	char id[SMC_MAX_EID_LEN + 1];

	snprintf(id, sizeof(id), "%-*s", SMC_MAX_EID_LEN, "BENCH");
	add_text(&addition, SMC_NLA_EID_TABLE_ENTRY, id);
	ask(&addition, "adding an enterprise ID");
}

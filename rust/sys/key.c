// SPDX-License-Identifier: GPL-2.0
/* Shims for keyrings and HMAC, which the kernel crate has no bindings for. */
#include <crypto/sha2.h>
#include <keys/user-type.h>
#include <linux/ctype.h>
#include <linux/random.h>

#include "bindings.h"

#ifdef CONFIG_KEYS
/* Ignores white space around the secret, so that "echo" and "printf" give the same key. */
static int prepare(struct hmac_sha256_key *hmac, const struct user_key_payload *payload)
{
	const char *secret, *end;

	if (!payload)
		return -EKEYREVOKED;
	secret = payload->data;
	end = secret + payload->datalen;
	while (secret < end && isascii(*secret) && isspace(*secret))
		secret++;
	while (secret < end && isascii(end[-1]) && isspace(end[-1]))
		end--;
	if (secret == end)
		return -ENODATA;
	hmac_sha256_preparekey(hmac, (const u8 *)secret, end - secret);
	return 0;
}

static int request(struct hmac_sha256_key *hmac, const char *description)
{
	struct key *key = request_key(&key_type_logon, description, NULL);
	int err;

	if (key == ERR_PTR(-ENOKEY))
		key = request_key(&key_type_user, description, NULL);
	if (IS_ERR(key))
		return PTR_ERR(key);
	down_read(&key->sem);
	err = prepare(hmac, user_key_payload_locked(key));
	up_read(&key->sem);
	key_put(key);
	return err;
}
#else
static int request(struct hmac_sha256_key *hmac, const char *description)
{
	return -EOPNOTSUPP;
}
#endif

/* Returns a prepared HMAC key, which kfree_sensitive() frees, or an error pointer. */
void *rust_rdma_hmac_key_request(const char *description)
{
	struct hmac_sha256_key *hmac = kmalloc(sizeof(*hmac), GFP_KERNEL);
	int err;

	if (!hmac)
		return ERR_PTR(-ENOMEM);
	/* The key's users need nonces. */
	err = request(hmac, description) ?: wait_for_random_bytes();
	if (!err)
		return hmac;
	kfree_sensitive(hmac);
	return ERR_PTR(err);
}

void rust_rdma_hmac_sign(const void *hmac, const u8 *message, size_t len, u8 *digest)
{
	hmac_sha256(hmac, message, len, digest);
}

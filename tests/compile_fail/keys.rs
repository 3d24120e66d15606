// SPDX-License-Identifier: GPL-2.0

//! A module cannot see or forge local addresses and keys. A remote address and its key are one
//! value.

use rdma::{
    memory::{Buffer, Invalidation, Region, Remote},
    qp::SendQueue,
    Access, Address, Path, Port, ProtectionDomain, Result,
};

pub fn write(send: &mut SendQueue<'_>, buffer: Buffer, to: Remote) -> Result {
    #[cfg(mistake = "make_up_a_local_address_and_key")]
    let buffer = (0x271e_b000_u64, 0x1000_u32, 0x1234_u32);
    Ok(send.write(buffer, to)?)
    //~^ make_up_a_local_address_and_key E0308 mismatched types
}

pub fn aim(mut buffer: Buffer, pd: &ProtectionDomain) -> Result<Buffer> {
    #[cfg(mistake = "change_a_local_address")]
    buffer.entries.iter_mut().for_each(|sge| sge.addr = 0x1000);
    //~^ change_a_local_address E0616 field `entries` of struct `Buffer` is private
    #[cfg(mistake = "take_the_key_to_all_memory")]
    let _key = pd.local_key();
    //~^ take_the_key_to_all_memory E0624 method `local_key` is private
    buffer = Buffer::new(pd, 2 * buffer.size())?;
    Ok(buffer)
}

pub fn name(send: &mut SendQueue<'_>, region: &mut Region) -> Result<Remote> {
    #[cfg(mistake = "make_up_a_remote_key")]
    let remote = Remote {
        key: 0x1234,
        //~^ make_up_a_remote_key E0451 private
        address: 0x1000,
        //~^ make_up_a_remote_key E0451 private
        len: 64,
        //~^ make_up_a_remote_key E0451 private
    };
    #[cfg(not(mistake = "make_up_a_remote_key"))]
    let remote = send.expose(region, Access::Read)?;
    Ok(remote)
}

pub fn advance(mut remote: Remote) -> Result<Remote> {
    #[cfg(mistake = "change_a_remote_address")]
    let _ = core::mem::replace(&mut remote.address, 0x1000);
    //~^ change_a_remote_address E0616 field `address` of struct `Remote` is private
    remote = remote.part(8, 8)?;
    Ok(remote)
}

pub fn acknowledge(region: &mut Region, invalidation: Invalidation) -> bool {
    #[cfg(mistake = "make_up_an_invalidated_key")]
    let invalidation = Invalidation(0x1234);
    //~^ make_up_an_invalidated_key E0423 cannot initialize a tuple struct which contains private fields
    region.acknowledge(invalidation)
}

pub fn find(port: &Port, peer: Address) -> Result<Path> {
    #[cfg(mistake = "make_up_a_path")]
    let path = Path::default();
    //~^ make_up_a_path E0599 no function or associated item named `default`
    #[cfg(not(mistake = "make_up_a_path"))]
    let path = Path::resolve(port, peer, Default::default())?;
    Ok(path)
}

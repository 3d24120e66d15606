// SPDX-License-Identifier: GPL-2.0

//! Pages belong to the adapter or the disk from their posting to their completion, and an exposure ends once.

use rdma::{
    block::{BlockDevice, Operation},
    cma::{Connection, Request},
    io::{self, Context, Exposure, OwnedPages, Queue, Received},
    memory::Remote,
    qp::{self, QueuePair},
    Access,
};

pub struct Ulp;

impl io::Handler for Ulp {
    type Pages = OwnedPages;
    type Tag = ();
    type Mail = ();

    fn received(&mut self, _: &mut Context<'_, Self>, _: Received) {}
    fn completed(&mut self, _: &mut Context<'_, Self>, _: (), _: OwnedPages, _: rdma::Result) {}
}

pub fn read(io: &mut Context<'_, Ulp>, pages: OwnedPages, from: Remote) -> rdma::Result {
    io.read(pages, from, ())?;
    #[cfg(mistake = "look_at_pages_during_a_read")]
    let _ = pages.copy_to(0, &mut [0]);
    //~^ look_at_pages_during_a_read E0382 borrow of moved value: `pages`
    Ok(())
}

pub fn expose(io: &mut Context<'_, Ulp>, pages: OwnedPages) -> rdma::Result {
    let exposure = io.expose(pages, Access::Write, ())?;
    #[cfg(mistake = "free_exposed_pages")]
    drop(pages);
    //~^ free_exposed_pages E0382 use of moved value: `pages`
    io.revoke(exposure)?;
    #[cfg(mistake = "revoke_twice")]
    io.revoke(exposure)?;
    //~^ revoke_twice E0382 use of moved value: `exposure`
    Ok(())
}

pub fn keep(exposure: &Exposure) -> Remote {
    #[cfg(mistake = "copy_an_exposure")]
    let _ = Exposure::clone(exposure);
    //~^ copy_an_exposure E0277 `Exposure: Clone` is not satisfied
    exposure.remote()
}

pub fn store(disk: &BlockDevice, capsule: Received) -> rdma::Result<u8> {
    let opcode = &capsule[0];
    #[cfg(not(mistake = "read_a_capsule_that_the_disk_has"))]
    let opcode = &{ *opcode };
    let payload = capsule.into_payload(64..576)?;
    //~^ read_a_capsule_that_the_disk_has E0505 cannot move out of `capsule` because it is borrowed
    disk.submit(Operation::Write, 0, payload, |_, _| ());
    Ok(*opcode)
}

pub fn load(disk: &BlockDevice, pages: OwnedPages, _vector: kernel::alloc::KVec<u8>) {
    let tag = 7;
    #[cfg(mistake = "give_the_disk_a_vector")]
    disk.submit(Operation::Read, 0, _vector, |_, _| ());
    //~^ give_the_disk_a_vector E0277 Pages` is not satisfied
    #[cfg(mistake = "let_a_bio_borrow_the_stack")]
    disk.flush(|_| assert!(tag != 0));
    //~^ let_a_bio_borrow_the_stack E0373 closure may outlive the current function
    disk.submit(Operation::Read, tag, pages, |_, _| ());
}

#[cfg(mistake = "promise_pages_of_ones_own")]
impl io::Pages for Ulp {
    //~^ promise_pages_of_ones_own E0200 requires an `unsafe impl` declaration
    fn segments(&self) -> impl ExactSizeIterator<Item = io::Segment> {
        core::iter::empty()
    }
}

pub fn accept(request: Request, queue: Queue<Ulp>) -> rdma::Result<Connection<Queue<Ulp>>> {
    let connection = request.accept(queue, &[]);
    #[cfg(mistake = "reject_after_accepting")]
    request.reject(&[])?;
    //~^ reject_after_accepting E0382 use of moved value: `request`
    connection
}

#[cfg(mistake = "give_rdma_cm_a_connected_qp")]
pub type Unconnected<H> = QueuePair<H, qp::ReadyToSend>;
#[cfg(not(mistake = "give_rdma_cm_a_connected_qp"))]
pub type Unconnected<H> = QueuePair<H, qp::Init>;

pub fn answer<H: qp::Handler>(request: Request, qp: Unconnected<H>) -> bool {
    fn takes(_: Request, _: impl rdma::cma::Connectable) -> bool {
        true
    }
    takes(request, qp)
    //~^ give_rdma_cm_a_connected_qp E0277 Connectable` is not satisfied
}

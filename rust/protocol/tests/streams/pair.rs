// SPDX-License-Identifier: GPL-2.0

//! A pair of these tests' nodes.

pub use crate::common::pair::Path;

use crate::{
    common::{pair, Heap},
    node::Node,
};
use tandem_protocol::stream::{Config, Memory, Streams};

pub type Pair<M = Heap> = pair::Pair<Node<M>>;

impl<M: Memory> pair::Peer for Node<M> {
    fn streams(&mut self) -> &mut Streams<impl Memory> {
        &mut self.streams
    }
}

impl Pair {
    /// An idle pair on the usual path.
    pub fn new(config: Config) -> Self {
        Self::on(Path::USUAL, config)
    }
}

impl<M: Memory> Pair<M> {
    /// An idle pair.
    pub fn on(path: Path, config: Config) -> Self {
        Self::of([0, 1].map(|side| Node::new(side, config)), path)
    }
}

// SPDX-License-Identifier: GPL-2.0

//! An endpoint's decisions: back-off, path choice, admission and deadlines.

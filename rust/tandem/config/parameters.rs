// SPDX-License-Identifier: GPL-2.0

//! The module parameters: one for each setting, and `sockets`.

use super::{refuse, Settings, Shown};
use kernel::{prelude::*, str::kstrtobool_bytes};

macro_rules! declare {
    ($($index:literal $name:ident $default:literal $description:literal;)*) => {
        // The statics have the settings' names, which would shadow variables elsewhere.
        mod statics {
            rdma::text_params! { $($name = $default, $description;)* }
        }
        static PARAMETERS: &[&rdma::TextParam] = &[$(&statics::$name),*];
    };
}
tandem_protocol::with_keys!(declare);

mod module_wide {
    rdma::text_params! {
        sockets = "off", "on: let every user open sockets over RDMA, as IP protocol 253; needs no role (default off)";
    }
}

impl Settings {
    /// Parses the module parameters.
    pub(crate) fn from_parameters(has_sockets: bool) -> Result<Self> {
        let value_of = |index: usize| PARAMETERS[index].value();
        Self::parse_with(c"tandem0", value_of, |parsed| match has_sockets {
            true => parsed.check_with_sockets(),
            false => parsed.check(),
        })
    }
}

/// Parses the parameter `sockets`.
pub(crate) fn has_sockets() -> Result<bool> {
    let text = module_wide::sockets.value()?;
    let value = text.to_bytes().trim_ascii();
    let why = "expected on or off";
    match value {
        [] => Ok(false),
        _ => kstrtobool_bytes(value)
            .map_err(|_| refuse(c"sockets", format_args!("sockets={}: {why}", Shown(value)))),
    }
}

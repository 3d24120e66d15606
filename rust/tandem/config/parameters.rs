// SPDX-License-Identifier: GPL-2.0

//! The module parameters: one for each setting.

use super::Settings;
use kernel::prelude::*;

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

impl Settings {
    /// Parses the module parameters. Returns `None` if they give no role.
    pub(crate) fn from_parameters() -> Result<Option<Self>> {
        let settings = Self::parse(c"tandem0", |index| PARAMETERS[index].value())?;
        Ok(settings.role.map(|_| settings))
    }
}

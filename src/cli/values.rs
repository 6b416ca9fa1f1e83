//! Values that more than one subcommand takes.

use std::str::FromStr;

use ipoib_netstack::PKey;

/// `ID=PKEY`: frames with this VLAN tag travel on this partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VlanMapping {
    pub id: u16,
    pub pkey: PKey,
}

impl FromStr for VlanMapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (id, pkey) = text
            .split_once('=')
            .ok_or_else(|| format!("`{text}` is not ID=PKEY; expected, for example, 10=0x8001"))?;
        let id = (id.trim().parse().ok().filter(|id| (1..=4094).contains(id)))
            .ok_or_else(|| format!("`{id}` is not a VLAN id; expected a number from 1 to 4094"))?;
        Ok(Self { id, pkey: pkey.parse().map_err(|error| format!("{error}"))? })
    }
}

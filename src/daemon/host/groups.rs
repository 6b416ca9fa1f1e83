//! The multicast groups that the kernel has joined. Netlink lists IPv4's only on recent kernels, so
//! both families are read from /proc.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::net::{IpAddr, Ipv6Addr};

use super::interface::HostInterface;

/// Twice what the link can join, so that it is the link that says when there are too many.
const MAX_GROUPS: usize = 4096;

/// The files stay open, so that reading them needs no free descriptor.
pub struct GroupLists(Vec<File>);

impl GroupLists {
    pub fn open() -> Self {
        let open = |name| File::open(format!("/proc/thread-self/net/{name}"));
        let ipv4 = open("igmp").inspect_err(|error| {
            log::warn!(
                "cannot read the host's multicast groups: {error}, so only those that it reports \
                 are joined; mount /proc"
            );
        });
        // A kernel with no IPv6 lacks the second.
        Self([ipv4, open("igmp6")].into_iter().flatten().collect())
    }

    /// The groups of the interfaces in `tags`, each with its interface's tag.
    pub fn read(
        &self,
        tags: &BTreeMap<HostInterface, Option<u16>>,
    ) -> io::Result<Vec<(Option<u16>, IpAddr)>> {
        let mut groups = BTreeSet::new();
        for mut file in &self.0 {
            file.rewind()?;
            parse(BufReader::new(file), |index, group| {
                let tag = tags.get(&HostInterface { index }).filter(|_| groups.len() < MAX_GROUPS);
                groups.extend(tag.map(|&tag| (tag, group)));
            })?;
        }
        Ok(groups.into_iter().collect())
    }
}

/// Shows `each` every group in either file, with its interface's index. A line of `igmp6` has both.
/// In `igmp`, a line with the index is followed by an indented one for each group.
fn parse(file: impl BufRead, mut each: impl FnMut(u32, IpAddr)) -> io::Result<()> {
    let mut index = None;
    for line in file.split(b'\n') {
        let line = line?;
        // A name need not be UTF-8, and may hold what Unicode calls a space.
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_ascii_whitespace();
        let group = if line.starts_with('\t') {
            // The kernel prints the address's bytes as one number in the host's order.
            let number = words.next().and_then(|word| u32::from_str_radix(word, 16).ok());
            number.map(|number| IpAddr::from(number.to_ne_bytes()))
        } else {
            index = words.next().and_then(|word| word.parse().ok());
            let hex = words.nth(1).filter(|word| word.len() == 32);
            let number = hex.and_then(|word| u128::from_str_radix(word, 16).ok());
            number.map(|number| Ipv6Addr::from(number).into())
        };
        if let Some((index, group)) = index.zip(group) {
            each(index, group);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(file: &[u8]) -> Vec<String> {
        let mut found = Vec::new();
        parse(file, |index, group| found.push(format!("{index} {group}"))).unwrap();
        found
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn ipv4_groups_belong_to_the_interface_above_them() {
        let file = b"Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n\
            1\tlo        :     1      V3\n\
            \t\t\t\t010000E0     1 0:00000000\t\t0\n\
            12345\ta-long-name\xff:     2      V3\n\
            \t\t\t\t030201EF     1 0:00000000\t\t0\n\
            \t\t\t\t010000E0     1 0:00000000\t\t0\n";
        assert_eq!(groups(file), ["1 224.0.0.1", "12345 239.1.2.3", "12345 224.0.0.1"]);
    }

    #[test]
    fn an_ipv6_group_has_its_interface_on_its_line() {
        let file = b"1    lo              ff020000000000000000000000000001     1 0000000C 0\n\
            4    eth0            ff0200000000000000000001ff000002     1 00000004 0\n";
        assert_eq!(groups(file), ["1 ff02::1", "4 ff02::1:ff00:2"]);
    }
}

//! The multicast groups that the kernel has joined. Netlink lists IPv4's only on recent kernels, so
//! both families are read from /proc.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::net::{IpAddr, Ipv6Addr};

use super::description::HostInterface;

/// Twice what the link can join, so that it is the link that says when there are too many. Those of
/// neighbour discovery have as many again, so that no others keep them out.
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
        let mut kinds = [BTreeSet::new(), BTreeSet::new()];
        for mut file in &self.0 {
            file.rewind()?;
            parse(BufReader::new(file), |index, group| {
                let groups = &mut kinds[usize::from(is_solicited_node(group))];
                let tag = tags.get(&HostInterface { index }).filter(|_| groups.len() < MAX_GROUPS);
                groups.extend(tag.map(|&tag| (tag, group)));
            })?;
        }
        Ok(kinds.into_iter().flatten().collect())
    }
}

/// RFC 4291 §2.7.1.
fn is_solicited_node(group: IpAddr) -> bool {
    matches!(group, IpAddr::V6(ip) if matches!(ip.segments(), [0xff02, 0, 0, 0, 0, 1, 0xff00..=0xffff, _]))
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
    fn too_many_groups_of_either_family_keep_out_none_of_neighbour_discovery() {
        let ipv4 = (0..=MAX_GROUPS).map(|number| format!("\t{:08X}\n", number << 8 | 0xef));
        let ipv6 = (0..=MAX_GROUPS).map(|number| format!("7 ib0 ff05{number:028x}\n"));
        let files = [
            format!("7 ib0\n{}", ipv4.collect::<String>()),
            ipv6.collect::<String>() + "7 ib0 ff0200000000000000000001ff001234\n",
        ];
        let files = files.map(|text| {
            let mut file = tempfile::tempfile().unwrap();
            io::Write::write_all(&mut file, text.as_bytes()).unwrap();
            file
        });
        let tags = [(HostInterface { index: 7 }, None)].into();
        let groups = GroupLists(files.into()).read(&tags).unwrap();
        assert_eq!(groups.len(), MAX_GROUPS + 1);
        assert!(groups.contains(&(None, "ff02::1:ff00:1234".parse().unwrap())));
    }

    #[test]
    fn an_ipv6_group_has_its_interface_on_its_line() {
        let file = b"1    lo              ff020000000000000000000000000001     1 0000000C 0\n\
            4    eth0            ff0200000000000000000001ff000002     1 00000004 0\n";
        assert_eq!(groups(file), ["1 ff02::1", "4 ff02::1:ff00:2"]);
    }
}

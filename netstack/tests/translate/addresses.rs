//! Leases hang on derived addresses. The values are from a separate FNV-1a, written in Python.

use ipoib_netstack::internal::port_mac;
use ipoib_netstack::{Guid, MacAddress, PKey};

#[test]
fn a_ports_mac_is_pinned_and_ignores_the_membership_bit() {
    let mac = |pkey| port_mac(Guid::new(0x0002_c903_000b_6521), PKey::new(pkey));
    assert_eq!(mac(0xffff).to_string(), "82:de:6f:b4:91:34");
    assert_eq!(mac(0x8123).to_string(), "22:de:6e:a3:8f:32");
    assert_eq!(mac(0x0123), mac(0x8123));
}

#[test]
fn macs_parse_in_the_usual_spellings_only() {
    for text in ["02:00:5e:10:00:01", "02-00-5E-10-00-01", " 02:00:5e:10:00:01\n"] {
        assert_eq!(text.parse(), Ok(crate::support::MAC));
    }
    for text in ["", "02:00:5e:10:00", "02:00:5e:10:00:01:02", "2:0:5e:10:0:1", "+2:00:5e:10:00:01"]
    {
        assert!(text.parse::<MacAddress>().is_err(), "{text}");
    }
}

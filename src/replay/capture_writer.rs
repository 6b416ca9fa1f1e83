//! Saves what a link of the caller's own sends and receives.

use std::fmt;
use std::io::{self, Write};
use std::time::SystemTime;

use ipoib_netstack::internal::envelope_of;
use ipoib_netstack::report::Datagram;
use pcap_file::pcap::PcapTsResolution;

use crate::capture::{LinkType, Writer};

/// Writes what [`Link::start_capture`](crate::Link::start_capture) shows as a pcap file, in the
/// form of `ipoib up --capture`.
///
/// ```
/// use ipoib::replay::CaptureWriter;
/// use ipoib::{Config, DeviceName, Link, Port, PortOptions, smoltcp::time::Instant};
///
/// let port = Port::open(&DeviceName::private_fabric()?, &PortOptions::default())?;
/// let mut link = Link::new(port, Config::default(), Instant::now())?;
/// let mut file = CaptureWriter::new(tempfile::tempfile()?)?;
/// link.start_capture(move |datagram| file.write(datagram).expect("room on the disk"));
/// link.join_group([239, 1, 2, 3].into())?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct CaptureWriter<W>(Writer<W>);

impl<W: Write> CaptureWriter<W> {
    /// Writes the file's header.
    ///
    /// # Errors
    ///
    /// Those of `output`.
    pub fn new(output: W) -> io::Result<Self> {
        let mut writer = Writer::new(output, PcapTsResolution::NanoSecond);
        writer.add_file_header(LinkType::ERF);
        writer.flush().map(|()| Self(writer))
    }

    /// Writes and flushes one record, with the time of day.
    ///
    /// # Errors
    ///
    /// Those of the output.
    pub fn write(&mut self, datagram: Datagram<'_>) -> io::Result<()> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.0.add_erf(time, envelope_of(&datagram), datagram.payload(), 0);
        self.0.flush()
    }
}

impl<W> fmt::Debug for CaptureWriter<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CaptureWriter").finish_non_exhaustive()
    }
}

//! The stream of `tcp.rs`, through `ipoib::net`. Here the application copies its data.

use std::time::Instant;

use ipoib::Interface;
use ipoib::net::{Stack, TcpListener, TcpStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{RUN_TIME, spawn_peer};

const CHUNK_LEN: usize = 64 << 10;

fn run<F: Future<Output = std::io::Result<()>>>(
    fabric: &str,
    host: u8,
    work: impl FnOnce(Stack) -> F,
) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.expect("a runtime").block_on(async {
        let mut interface = Interface::open(&fabric.parse()?)?;
        interface.add_address([10, 0, 0, host], 24)?;
        let stack = Stack::new(interface)?;
        stack.set_buffer_size(crate::tcp::BUFFER_LEN);
        work(stack).await
    });
    result.expect("a working link");
}

pub fn receive(fabric: &str) {
    let mut sender = spawn_peer("tokio-sender", fabric);
    run(fabric, 2, async |stack| {
        let listener = TcpListener::bind(&stack, "0.0.0.0:5299").await?;
        let (mut stream, _) = tokio::time::timeout(10 * RUN_TIME, listener.accept()).await??;
        let (start, mut bytes, mut chunk) = (Instant::now(), 0, vec![0; CHUNK_LEN]);
        while start.elapsed() < RUN_TIME {
            bytes += stream.read(&mut chunk).await?;
        }
        println!("tcp_gbps={:.2}", bytes as f64 * 8.0 / start.elapsed().as_secs_f64() / 1e9);
        Ok(())
    });
    sender.kill().and_then(|()| sender.wait()).expect("the sender's end");
}

pub fn send(fabric: &str) {
    run(fabric, 1, async |stack| {
        let mut stream = TcpStream::connect(&stack, "10.0.0.2:5299").await?;
        let (start, chunk) = (Instant::now(), vec![1; CHUNK_LEN]);
        while start.elapsed() < 5 * RUN_TIME {
            stream.write_all(&chunk).await?;
        }
        Ok(())
    });
}

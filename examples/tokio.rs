//! An HTTP server on InfiniBand, with hyper.
//!
//! With no arguments it serves several clients at once on a private software fabric, and exits.
//! With `--device DEV[:PORT]` it gets an address by DHCP and serves until it is stopped.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;

use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use ipoib::net::{Stack, TcpListener, TcpStream};
use ipoib::{DeviceName, Interface};
use tokio::sync::Barrier;
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CLIENTS: usize = 8;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => serve_and_fetch().await,
        ["--device", device] => {
            let stack = Stack::new(Interface::open(&device.parse()?)?)?;
            stack.start_dhcp();
            serve(TcpListener::bind(&stack, "0.0.0.0:80").await?).await
        }
        _ => Err("usage: tokio [--device DEV[:PORT] | --device soft[:NAME]]".into()),
    }
}

async fn serve(listener: TcpListener) -> Result<()> {
    loop {
        let (stream, peer) = listener.accept().await?;
        let answer = service_fn(move |request: Request<Incoming>| async move {
            let page = format!("Hello, {peer}. You asked for {}.\n", request.uri());
            Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(page))))
        });
        let builder = server::conn::http1::Builder::new();
        tokio::spawn(builder.serve_connection(TokioIo::new(stream), answer));
    }
}

async fn serve_and_fetch() -> Result<()> {
    let fabric = DeviceName::private_fabric()?;
    let open = |host| -> Result<Stack> {
        let mut interface = Interface::open(&fabric)?;
        interface.add_address([192, 0, 2, host], 24)?;
        Ok(Stack::new(interface)?)
    };
    let (server, clients) = (open(1)?, open(2)?);
    tokio::spawn(serve(TcpListener::bind(&server, "0.0.0.0:80").await?));

    let all_connected = Arc::new(Barrier::new(CLIENTS));
    let fetches =
        (0..CLIENTS).map(|it| fetch(clients.clone(), format!("/{it}"), all_connected.clone()));
    let mut fetches: JoinSet<_> = fetches.collect();
    while let Some(page) = fetches.join_next().await {
        print!("{}", page??);
    }
    Ok(())
}

async fn fetch(stack: Stack, path: String, all_connected: Arc<Barrier>) -> Result<String> {
    let stream = TcpStream::connect(&stack, "192.0.2.1:80").await?;
    all_connected.wait().await;
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::get(&path).header("host", "192.0.2.1").body(Empty::<Bytes>::new())?;
    let body = sender.send_request(request).await?.collect().await?.to_bytes();
    let page = String::from_utf8(body.to_vec())?;
    if page.ends_with(&format!(" {path}.\n")) {
        Ok(page)
    } else {
        Err(format!("{path} gave: {page}").into())
    }
}

//! As much of HTTP/1.1 (RFC 9110 and RFC 9112) as one page needs. Each connection gets one answer.

use httparse::{EMPTY_HEADER, Error, Status};

use super::client::Request;

/// Proxies and single sign-on add long headers. Common servers take 8 to 64 KiB.
const LONGEST_HEAD: usize = 64 * 1024;
const MOST_HEADERS: usize = 1024;
const TOO_LARGE: &str = "431 Request Header Fields Too Large";

pub fn parse(bytes: &[u8]) -> Request {
    let mut headers = [EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let is_page = matches!(request.path.map(path), Some("/metrics" | "/"));
    Request::Refused(refusal(match (parsed, request.method) {
        (Ok(Status::Partial), _) if bytes.len() < LONGEST_HEAD => return Request::Incomplete,
        (Ok(Status::Partial) | Err(Error::TooManyHeaders), _) => TOO_LARGE,
        (Err(_), _) => "400 Bad Request",
        (Ok(_), _) if !is_page => "404 Not Found",
        (Ok(_), Some("GET")) => return Request::ForStatus(<[u8]>::len),
        (Ok(_), Some("HEAD")) => return Request::ForStatus(head_len),
        (Ok(_), _) => "405 Method Not Allowed",
    }))
}

/// A request's target without its query. It may be a whole URL (RFC 9112 §3.2.2).
fn path(target: &str) -> &str {
    let target = target.split('?').next().unwrap_or_default();
    match target.split_once("://") {
        Some((_, rest)) if !target.starts_with('/') => rest.find('/').map_or("/", |at| &rest[at..]),
        _ => target,
    }
}

fn head_len(response: &[u8]) -> usize {
    response.windows(4).position(|bytes| bytes == b"\r\n\r\n").map_or(0, |at| at + 4)
}

pub fn response(code: &str, content_type: &str, body: &str) -> Vec<u8> {
    let head = format!("HTTP/1.1 {code}\r\nAllow: GET, HEAD\r\nConnection: close\r\n");
    let len = body.len();
    format!("{head}Content-Length: {len}\r\nContent-Type: {content_type}\r\n\r\n{body}").into()
}

/// It has no body, and so also answers HEAD.
pub fn refusal(code: &str) -> Vec<u8> {
    response(code, "text/plain", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The status code, and the body that is sent of a page that says "page".
    fn answer(request: &str) -> (u16, String) {
        let page = response("200 OK", "text/plain", "page");
        let bytes = match parse(request.as_bytes()) {
            Request::Incomplete => return (0, String::new()),
            Request::ForStatus(len) => page[..len(&page)].to_vec(),
            Request::Refused(bytes) => bytes,
        };
        let mut headers = [EMPTY_HEADER; 8];
        let mut response = httparse::Response::new(&mut headers);
        let body = response.parse(&bytes).unwrap().unwrap();
        (response.code.unwrap(), String::from_utf8(bytes[body..].into()).unwrap())
    }

    #[test]
    fn a_request_is_answered_once_it_is_whole() {
        for (whole, code, body) in [
            ("GET /metrics?a=b://c HTTP/1.1\r\nHost: a\r\n\r\n", 200, "page"),
            ("GET / HTTP/1.0\n\n", 200, "page"),
            ("\r\nGET http://[::1]:9617/metrics HTTP/1.1\r\n\r\n", 200, "page"),
            ("HEAD /metrics HTTP/1.1\r\n\r\n", 200, ""),
            ("HEAD /favicon.ico HTTP/1.1\r\n\r\n", 404, ""),
            ("GET /a://b/metrics HTTP/1.1\r\n\r\n", 404, ""),
            ("POST /metrics HTTP/1.1\r\nContent-Length: 9\r\n\r\n", 405, ""),
        ] {
            assert_eq!(answer(whole), (code, body.into()), "{whole}");
            assert!((0..whole.len()).all(|len| answer(&whole[..len]).0 == 0), "{whole}");
        }
    }

    #[test]
    fn large_headers_are_taken_up_to_a_limit() {
        let with = |headers: String| answer(&format!("GET / HTTP/1.1\r\n{headers}")).0;
        assert_eq!(with(format!("Cookie: {}\r\n\r\n", "x".repeat(60_000))), 200);
        assert_eq!(with(format!("Cookie: {}", "x".repeat(70_000))), 431);
        assert_eq!(with("A: b\r\n".repeat(500) + "\r\n"), 200);
        assert_eq!(with("A: b\r\n".repeat(2000) + "\r\n"), 431);
    }

    #[test]
    fn another_protocol_is_refused_at_once() {
        for greeting in ["\x16\x03\x01", "PRI * HTTP/2.0\r\n"] {
            assert_eq!(answer(greeting).0, 400);
        }
    }
}

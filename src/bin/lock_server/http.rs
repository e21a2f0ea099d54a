//! Just enough HTTP for a scraper: one GET for each connection, bounded in size, time and number.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::common::start_thread;

/// Far more than scrapers and probes open at once. Others are closed unanswered.
const MAX_CONNECTIONS: usize = 64;
/// A browser's request with its cookies fits.
const MAX_REQUEST_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 100;
/// How long a peer may take over its request, and over reading the answer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// For probes, once lock clients have taken every other. One of them may snatch a spare as it is
/// given up, so there are several.
const SPARE_DESCRIPTORS: usize = 4;
/// Keeps a lack of descriptors from becoming a busy loop.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A status such as `200 OK`, and a body of plain text.
pub type Response = (&'static str, String);

pub fn listen(address: &str) -> Result<TcpListener, String> {
    let bound = match address.parse::<u16>() {
        Ok(port) => TcpListener::bind(("127.0.0.1", port)),
        Err(_) => TcpListener::bind(address),
    };
    bound.map_err(|cause| {
        format!("cannot serve metrics on {address:?}: {cause}; give --metrics a free PORT or HOST:PORT")
    })
}

/// Answers by path, from other threads, until the process ends.
pub fn serve(
    listener: TcpListener,
    answer: impl Fn(&str) -> Response + Send + Sync + 'static,
) -> io::Result<()> {
    let answer = Arc::new(answer);
    let mut spares = Vec::new();
    add_spares(&mut spares);
    start_thread("metrics", move || {
        for connection in listener.incoming() {
            match connection {
                // Each connection's thread holds one reference.
                Ok(_) if Arc::strong_count(&answer) > MAX_CONNECTIONS => {}
                Ok(stream) => {
                    add_spares(&mut spares);
                    let (stream, answer) = (Arc::new(stream), answer.clone());
                    let respond = move || drop(serve_connection(&stream, &*answer));
                    // An unanswered probe would get a working server restarted.
                    if start_thread("metrics", respond.clone()).is_err() {
                        respond();
                    }
                }
                Err(_) => {
                    drop(spares.pop());
                    let Ok((stream, _)) = listener.accept() else {
                        thread::sleep(ACCEPT_RETRY);
                        continue;
                    };
                    let _ = serve_connection(&stream, &*answer);
                    // Closing it would hand its descriptor to the next lock client.
                    let _ = stream.shutdown(Shutdown::Both);
                    spares.push(stream.into());
                }
            }
        }
    })
}

fn add_spares(spares: &mut Vec<OwnedFd>) {
    while spares.len() < SPARE_DESCRIPTORS
        && let Ok(file) = File::open("/dev/null")
    {
        spares.push(file.into());
    }
}

fn serve_connection(mut stream: &TcpStream, answer: &impl Fn(&str) -> Response) -> io::Result<()> {
    let request = read_request(stream)?;
    let (status, body) = match &request {
        Some((method, path)) if method == "GET" || method == "HEAD" => answer(path),
        Some(_) => ("501 Not Implemented", "only GET and HEAD are served\n".into()),
        None => ("400 Bad Request", "not an HTTP request, or too long a one\n".into()),
    };
    let mut response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    if request.is_none_or(|(method, _)| method != "HEAD") {
        response += &body;
    }
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(response.as_bytes())
}

/// The method, and the path without its query; `None` for a bad request.
fn read_request(mut stream: &TcpStream) -> io::Result<Option<(String, String)>> {
    let deadline = Instant::now() + TIMEOUT;
    let mut buffer = vec![0; MAX_REQUEST_BYTES];
    let mut filled = 0;
    loop {
        // Once no time is left this fails, since a timeout of zero is refused.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let count = stream.read(&mut buffer[filled..])?;
        filled += count;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&buffer[..filled]) {
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.map(String::from).zip(path.map(String::from)));
            }
            Ok(httparse::Status::Partial) if count > 0 && filled < buffer.len() => {}
            _ => return Ok(None),
        }
    }
}

//! `mrmq send` on a pipe that stays open.

use std::io::Write;
use std::process::Stdio;

use crate::prelude::*;

#[tokio::test]
async fn a_short_first_line_is_sent_at_once_in_every_encoding() {
    let cluster = TestCluster::start().await;
    let seen = Seen::default();
    let _consumer = cluster
        .consumer("g", "t")
        .start(seen.handler())
        .await
        .unwrap();
    let cases: [(&[u8], &[u8]); 6] = [
        (b"1\n", b"1"),
        (b"2\r\n", b"2"),
        (b"\xef\xbb\xbf3\n", b"3"),
        (b"\xff\xfe4\0\n\0", b"4"),
        (b"\xfe\xff\x005\0\n", b"5"),
        // Latin-1 that begins as a byte-order mark does.
        (b"\xef\n", b"\xef"),
    ];
    for (index, (input, body)) in cases.into_iter().enumerate() {
        let mut command = mrmq(&cluster.nameserver, &["send", "t", "--timeout", "60s"]);
        let mut sender = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        let mut pipe = sender.stdin.take().unwrap();
        pipe.write_all(input).unwrap();
        assert_eq!(seen.wait_for(index + 1).await[index].body(), body);
        drop(pipe);
        let exit = tokio::task::spawn_blocking(move || sender.wait());
        assert!(soon(exit).await.unwrap().unwrap().success());
    }
}

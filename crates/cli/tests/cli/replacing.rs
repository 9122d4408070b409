//! Replacing a file that is there.

use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::{Desk, waves};

#[test]
fn writing_through_a_link_is_noted() {
    let desk = Desk::new();
    desk.save("in", [waves("w", &[2])]);
    desk.write("blobs/1234", "shared");
    symlink("blobs/1234", desk.path("link.safetensors")).unwrap();
    desk.notes_all("unpack in -o link.safetensors", &["is a link", "blobs/1234"]);
    assert!(desk.read("blobs/1234") == desk.read("in"));
}

#[test]
#[ignore = "needs root, to give a file away"]
fn the_owner_and_the_group_stay() {
    let desk = Desk::new();
    desk.save("in", [waves("w", &[2])]);
    for (command, path) in
        [("pack in -o m.sbs", "m.sbs"), ("unpack in -o out/", "out/model.safetensors")]
    {
        desk.write(path, "old");
        chown(desk.path(path), Some(1234), Some(567)).expect("this test needs root");
        desk.run(command);
        let new = desk.path(path).metadata().unwrap();
        assert!((new.uid(), new.gid()) == (1234, 567) && desk.read(path) != b"old");
    }
}

#[test]
#[allow(unsafe_code)]
fn a_hangup_leaves_nothing_behind_unless_it_is_ignored() {
    let desk = Desk::new();
    desk.save("in", (0..64).map(|i| waves(&format!("w{i}"), &[256, 1024])));
    let cases = [(libc::SIG_DFL, ["in"].as_slice()), (libc::SIG_IGN, &["in", "m.sbs"])];
    for (on_hangup, left) in cases {
        let mut pack = Command::new(env!("CARGO_BIN_EXE_packmat"));
        pack.args("pack in -o m.sbs --codec nuq --threads 1".split(' ')).current_dir(&desk.0);
        // Set in both cases, since the tests themselves may run under `nohup`.
        // SAFETY: `signal` is async-signal-safe, and neither action runs a handler.
        unsafe {
            pack.pre_exec(move || {
                libc::signal(libc::SIGHUP, on_hangup);
                Ok(())
            });
        }
        let mut child = pack.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        while desk.tree(".").len() < 2 {
            assert!(child.try_wait().unwrap().is_none());
        }
        Command::new("sh").args(["-c", &format!("kill -HUP {}", child.id())]).status().unwrap();
        child.wait().unwrap();
        assert_eq!(desk.tree("."), left);
    }
}

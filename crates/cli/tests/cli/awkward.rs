//! Inputs that have broken similar programs.

use packmat_tensor::{Bytes, DType, Entry, PackOptions, Store, f16, pack};

use crate::{Desk, entry, safetensors, waves};

#[test]
fn names_shapes_and_types_make_the_round_trip() {
    let desk = Desk::new();
    let long = "n".repeat(300);
    let names = [
        "0123456789abcdef",
        "0123456789abcdefg",
        "0123456789abcdefh",
        &long,
        "größe",
        "toc",
        "config",
        "packmat",
        "pm#1",
        "",
        "Fa",
        "Ba",
        "$a",
        "2a",
        "Ia",
    ];
    let shapes: [&[usize]; 6] = [&[], &[0], &[2, 0], &[1, 1], &[2, 1, 2, 3], &[1, 2, 1, 2, 2]];
    let named = names.iter().zip(shapes.iter().cycle()).map(|(name, shape)| waves(name, shape));
    let raw = |dtype: DType| {
        Entry::from_bytes(&dtype.to_string(), dtype, [2, 2], Bytes::new(vec![1; dtype.size_of(4)]))
            .unwrap()
    };
    let others = [DType::Bool, DType::Int8, DType::Int64, DType::F64, DType::Complex64].map(raw);
    for (entries, codec) in
        [(named.collect::<Vec<_>>(), "f32"), (others.into(), "nuq"), (vec![], "i8")]
    {
        desk.save("in", entries);
        desk.run(&format!("pack in -o m.sbs --codec {codec}"));
        desk.run("unpack m.sbs -o out");
        desk.assert_same_tensors("in", "out");
    }
}

#[test]
fn text_from_a_file_stays_text_and_side_files_stay_inside() {
    let desk = Desk::new();
    for escaping in [
        "../outside",
        "/outside",
        "..",
        "a/../../b",
        ".zprofile",
        "a/.git/config",
        "a\\b",
        "Model.safetensors",
    ] {
        let mut store = Store::default().with_entries([waves("\x1b[2J\nname", &[2, 2])]).unwrap();
        let mut bytes = Vec::new();
        store.metadata_mut().insert("key\r".into(), "\u{9b}31m\u{202e}".into());
        store.insert_file(escaping, Bytes::new("x"));
        pack(&store, &mut bytes, &PackOptions::default(), &()).unwrap();
        desk.write("m.sbs", bytes);
        desk.fails("unpack m.sbs -o inner/", &["side file"]);
        assert_eq!(desk.0.path().read_dir().unwrap().count(), 1);
    }
    let shown = desk.run("inspect m.sbs")
        + &desk.run("diff m.sbs m.sbs")
        + &desk.run("pack m.sbs --dry-run --codec sfp");
    assert!(shown.contains("\\u{1b}[2J\\nname") && !shown.contains(['\x1b', '\r', '\u{9b}']));
    assert_eq!(desk.json("inspect m.sbs")["tensors"][0]["name"], "\x1b[2J\nname");
    assert!(!desk.run("inspect m.sbs --json").contains(['\x1b', '\u{9b}', '\u{202e}']));
    assert_eq!(desk.json("inspect m.sbs")["metadata"]["key\r"], "\u{9b}31m\u{202e}");
}

#[test]
fn misaligned_data_is_read_and_nan_is_named() {
    let desk = Desk::new();
    let header = r#"{"w":{"dtype":"F32","shape":[2,150],"data_offsets":[0,1200]}}"#;
    assert!(!header.len().is_multiple_of(4));
    for (index, bad) in [(0, f32::NAN), (299, f32::INFINITY), (280, f32::NAN)] {
        let mut values = [1.96f32; 300];
        values[index] = bad;
        desk.write("in", safetensors(header, bytemuck::cast_slice(&values)));
        for codec in ["i8", "sfp", "nuq"] {
            desk.fails(
                &format!("pack in -o m.sbs --codec {codec}"),
                &["\"w\"", &format!("value {index} "), "--tensor 'w=keep'"],
            );
        }
        desk.run("pack in -o m.sbs --tensor w=keep");
        assert_eq!(
            desk.open("m.sbs").entries()[0].tensor().unwrap().bytes(),
            bytemuck::cast_slice::<_, u8>(&values)
        );
    }
}

#[cfg(unix)]
#[test]
fn shards_links_and_edited_indexes() {
    let desk = Desk::new();
    std::fs::create_dir(desk.path("model")).unwrap();
    for (shard, name) in [("one", "é"), ("two", "b"), ("stray", "c")] {
        desk.save(&format!("blobs/{shard}"), [waves(name, &[2, 2])]);
        std::os::unix::fs::symlink(
            format!("../blobs/{shard}"),
            desk.path(&format!("model/{shard}.safetensors")),
        )
        .unwrap();
    }
    let index = "model/model.safetensors.index.json";
    desk.write(index, r#"{"weight_map":{"\u00e9":"one.safetensors","b":"two.safetensors"}}"#);
    assert_eq!(desk.json("pack model -o clean.sbs")["tensors"].as_array().unwrap().len(), 2);
    desk.write(index, "\u{FEFF}{\r\n \"metadata\": {},\r\n \"weight_map\": {\"b\": \"./two.safetensors\", \"é\": \"one.safetensors\"}}\r\n");
    desk.run(&format!("pack {index} -o edited.sbs"));
    assert!(desk.read("clean.sbs") == desk.read("edited.sbs"));
    std::fs::remove_file(desk.path("blobs/two")).unwrap();
    desk.fails("pack model -o m.sbs", &["two.safetensors", "missing"]);

    std::os::unix::fs::symlink("clean.sbs", desk.path("link")).unwrap();
    desk.run("pack clean.sbs -o clean.sbs --codec f32");
    desk.run("pack clean.sbs -o link --codec bf16");
    assert_eq!(
        (
            desk.json("verify clean.sbs")["tensor_count"].as_u64(),
            desk.open("clean.sbs").entries()[0].dtype()
        ),
        (Some(2), DType::Bf16)
    );
}

#[test]
fn what_is_not_weights_is_called_by_its_name() {
    let desk = Desk::new();
    let huge_shape = safetensors(
        r#"{"w":{"dtype":"F32","shape":[8589934592,8589934592],"data_offsets":[0,0]}}"#,
        &[],
    );
    let cases: [(&[u8], &str); 9] = [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (b"PK\x03\x04\0\0\0\0\0\0", "zip"),
        (b"\x1F\x8B\x08\0\0\0\0\0\0\x03", "tar.gz"),
        (b"tjgg\x03\0\0\0\0\0", "before GGUF"),
        (b"", "empty"),
        (b"SBS\n\xFF\xFF\xFF\xFF\x10\0\0\0\0\0\0\0", "limit"),
        (b"\0\0\0\0\0\0\0\x40{}", "limit"),
        (&huge_shape, "more values than memory"),
    ];
    for (bytes, cause) in cases {
        desk.write("model/model.safetensors", bytes);
        desk.fails("pack model/model.safetensors -o m.sbs", &["model.safetensors", cause]);
    }
}

#[test]
fn cuts_and_flipped_bits_are_noticed() {
    let desk = Desk::new();
    desk.save("in", [waves("first", &[2, 64]), waves("second", &[2, 64])]);
    desk.run("pack in -o m.sbs");
    for whole in [desk.read("in"), desk.read("m.sbs")] {
        for len in [0, 3, 8, 9, 20, 300, whole.len() - 1] {
            desk.write("cut", &whole[..len]);
            desk.fails("inspect cut", &["truncated"]);
        }
    }
    let mut bytes = desk.read("m.sbs");
    bytes[512 + 40] ^= 1;
    desk.write("m.sbs", bytes);
    for command in ["verify m.sbs", "unpack m.sbs -o out", "pack m.sbs -o out"] {
        desk.fails(command, &["m.sbs", "\"second\"", "checksum"]);
    }
    assert!(!desk.path("out").exists());
}

#[test]
fn any_form_of_npy_gives_the_same_product() {
    let desk = Desk::new();
    desk.save("w", [entry("w", &[1, 3], vec![1f32, 10.0, 100.0])]);
    let forms = [
        (
            "'<f8', 'fortran_order': True, 'shape': (2, 3)",
            bytemuck::cast_slice(&[1f64, 4.0, 2.0, 5.0, 3.0, 6.0]).to_vec(),
            2,
        ),
        (
            "'>f4', 'fortran_order': False, 'shape': (2, 3)",
            [1f32, 2.0, 3.0, 4.0, 5.0, 6.0].map(f32::to_be_bytes).concat(),
            2,
        ),
        (
            "'<f2', 'fortran_order': False, 'shape': (3,)",
            bytemuck::cast_slice(&[1.0, 2.0, 3.0].map(f16::from_f32)).to_vec(),
            1,
        ),
    ];
    for (header, values, batch) in forms {
        desk.save_npy("x.npy", &format!("{{'descr': {header}, }}"), &values);
        desk.run("apply w w --input x.npy -o y.npy");
        assert_eq!(desk.floats("y.npy"), [321.0, 654.0][..batch]);
    }
    desk.fails("apply w w --input y.npy -o z.npy", &["[1, 1]", "[1, 3]"]);
}

#[test]
fn any_flipped_bit_in_the_key_of_the_manifest_is_damage() {
    let desk = Desk::new();
    // Without its manifest, this would pass for a file of gemma.cpp with one tensor.
    desk.save("in", [waves("w", &[2, 64]), entry("n", &[], vec![1i64])]);
    desk.run("pack in -o m.sbs");
    let whole = desk.read("m.sbs");
    let key = whole.windows(8).rposition(|bytes| bytes == b"packmat\0").unwrap();
    for bit in (0..16 * 8).step_by(3) {
        let mut bytes = whole.clone();
        bytes[key + bit / 8] ^= 1 << (bit % 8);
        desk.write("flipped.sbs", bytes);
        desk.fails("verify flipped.sbs", &["damaged"]);
    }
}

#[test]
fn a_tensor_of_an_unknown_type_is_listed_and_refused_only_when_used() {
    let desk = Desk::new();
    let header = r#" {"new":{"dtype":"F3","shape":[2,4],"data_offsets":[0,3]},"w":{"dtype":"U8","shape":[1],"data_offsets":[3,4]}}"#;
    desk.write("foreign", safetensors(header, &[1, 2, 3, 4]));

    desk.save("in", [entry("new", &[2, 4], vec![1u16; 8]), entry("w", &[1], vec![4u8])]);
    desk.run("pack in -o m.sbs");
    let mut bytes = desk.read("m.sbs");
    let manifest =
        packmat_tensor::BlobStore::new(Bytes::new(bytes.clone())).unwrap().get("packmat").unwrap();
    let start = bytes.windows(manifest.len()).position(|window| *window == *manifest).unwrap();
    let (records, checksum) = bytes[start..][..manifest.len()].split_last_chunk_mut::<4>().unwrap();
    let dtypes =
        records.windows(8).position(|window| window == [37, 0, 0, 0, 37, 0, 0, 0]).unwrap();
    records[dtypes] = 200;
    *checksum = crc32fast::hash(records).to_le_bytes();
    desk.write("later.sbs", bytes);

    for (file, cause) in [("foreign", "type \"F3\""), ("later.sbs", "type 200")] {
        let listed = &desk.json(&format!("inspect {file}"))["tensors"][0];
        assert!(listed["codec"] == "unknown" && listed["shape"][1] == 4, "{listed}");
        desk.notes_all(&format!("verify {file}"), &[cause]);
        for command in [
            format!("unpack {file} -o out"),
            format!("pack {file} -o out"),
            format!("diff {file} in"),
        ] {
            desk.fails(&command, &["\"new\"", cause, "upgrade"]);
        }
        desk.run(&format!("unpack {file} -o out --only w"));
        assert_eq!(desk.floats("out"), [4.0]);
    }
}

#[test]
fn f64_is_rounded_once() {
    let desk = Desk::new();
    // Each lies just beside a tie of the type, and f32 would put it on the tie.
    for (codec, step) in [("bf16", 2f64.powi(-7)), ("f16", 2f64.powi(-10))] {
        let nudge = 2f64.powi(-30);
        let values = vec![1.0 + step / 2.0 + nudge, -1.0 - 1.5 * step + nudge, 1.0 + step / 2.0];
        desk.save("in", [entry("w", &[3], values)]);
        desk.run(&format!("pack in -o m.sbs --tensor w={codec}"));
        assert_eq!(desk.floats("m.sbs"), [1.0 + step, -1.0 - step, 1.0].map(|x| x as f32));
    }
}

//! No command replaces one of its inputs with something else.

use crate::{Desk, waves};

fn with_inputs() -> Desk {
    let desk = Desk::new();
    let tensors = || [waves("w", &[4, 256]), waves("norm", &[256])];
    desk.save("m/model.safetensors", tensors());
    desk.write("m/config.json", "{}");
    desk.save("lone.safetensors", tensors());
    desk.save("stats", [crate::entry("w", &[256], vec![1f32; 256])]);
    desk.run("pack m -o m.sbs");
    desk.run("pack m -o packed");
    desk.run("unpack m -o shards/ --shard-size 1");
    desk.run("unpack m --only norm -o x.npy");
    desk
}

#[test]
fn an_output_that_would_lose_an_input_is_refused() {
    let desk = with_inputs();
    let everything =
        || Vec::from_iter(desk.tree(".").into_iter().map(|name| (desk.read(&name), name)));
    let before = everything();
    for command in [
        "apply m.sbs w --input x.npy -o m.sbs",
        "apply m.sbs w --input x.npy -o ./x.npy",
        "apply m w --input x.npy -o m/model.safetensors",
        "apply shards w --input x.npy -o shards/model-00002-of-00002.safetensors",
        "unpack m --only norm -o m/",
        "unpack m/model.safetensors --only norm -o m/",
        "unpack m -o m/model.safetensors",
        "unpack lone.safetensors --only norm -o lone.safetensors",
        "unpack shards -o shards/model-00001-of-00002.safetensors",
        "unpack shards --only norm -o shards/model.safetensors",
        "unpack packed -o packed",
        "pack m -o m/config.json",
        "pack m --codec q4_0 --calibration stats -o stats",
        "average m m.sbs -o m.sbs",
        "relayout m.sbs --layer 0 --input x.npy -o x.npy",
    ] {
        desk.fails(command, &["one of the inputs"]);
        assert!(everything() == before, "{command}");
    }
}

#[test]
fn a_part_of_a_packed_file_does_not_replace_the_original_beside_it() {
    let desk = with_inputs();
    desk.run("pack m -o m/a.sbs");
    desk.fails("unpack m/a.sbs --only norm -o m/", &["only a part"]);
    assert_eq!(desk.open("m").entries().len(), 2);
}

#[cfg(unix)]
#[test]
fn a_link_to_an_input_is_that_input() {
    let desk = with_inputs();
    std::os::unix::fs::symlink("m.sbs", desk.path("y.npy")).unwrap();
    desk.fails("apply m.sbs w --input x.npy -o y.npy", &["one of the inputs"]);
}

#[test]
fn a_model_may_become_another_form_of_itself() {
    let desk = with_inputs();
    for (command, model) in [
        ("pack m.sbs --codec f16 -o m.sbs", "m.sbs"),
        ("unpack m --dtype f16 -o m/", "m"),
        ("unpack lone.safetensors --dtype f16 -o lone.safetensors", "lone.safetensors"),
    ] {
        desk.run(command);
        assert_eq!(desk.names(model).len(), 2);
        assert_eq!(desk.open(model).get("w").unwrap().dtype().to_string(), "f16");
    }
    for _ in 0..2 {
        desk.run("apply m w --input x.npy -o m/y.npy");
        desk.run("pack m -o m/small.sbs");
    }
}

#[test]
fn a_calibration_in_the_models_folder_is_not_packed() {
    let desk = with_inputs();
    desk.write("m/stats.safetensors", desk.read("stats"));
    desk.run("pack m --codec q4_0 --calibration m/stats.safetensors -o small.sbs");
    desk.run("unpack small.sbs -o back/");
    assert_eq!(desk.tree("back"), ["config.json", "model.safetensors"]);
    assert_eq!(desk.names("back").len(), 2);
}

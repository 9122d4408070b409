//! Messages that gemma.cpp wrote, and the compatibility rules.

use std::fmt::Debug;

use packmat_fields::{Enum, Error, Record, Text, Visitor, read, write};
use proptest::prelude::*;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

macro_rules! record {
    ($name:ident { $($field:ident: $type:ty = $default:expr => $visit:ident),+ }) => {
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        struct $name { $($field: $type),+ }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default),+ }
            }
        }

        impl Record for $name {
            fn visit(&mut self, v: &mut impl Visitor) -> Result<(), Error> {
                $(v.$visit(&mut self.$field)?;)+
                Ok(())
            }
        }
    };
}

macro_rules! outer {
    ($name:ident of $inner:ident $($more:tt)*) => {
        record!($name {
            u: u32 = 1 => field, i: i32 = -2 => field, q: u64 = 3 => field, f: f32 = 1.5 => field,
            b: bool = true => field, e: Three = Three(1) => enumeration, s: String = "dflt".into() => field,
            vu: Vec<u32> = vec![] => field, vs: Vec<String> = vec![] => field,
            r#in: $inner = $inner::default() => field, vin: Vec<$inner> = vec![] => field, tail: u32 = 9 => field
            $($more)*
        });
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
struct Three(u32);

impl Enum for Three {
    fn number(self) -> u32 {
        self.0
    }

    fn from_number(number: u32) -> Option<Self> {
        (number < 3).then_some(Self(number))
    }
}

record!(Inner1 { a: u32 = 7 => field, s: String = "in".into() => field });
record!(Inner2 {
    a: u32 = 7 => field, s: String = "in".into() => field, f: f32 = 0.5 => field, v: Vec<u32> = vec![] => field
});
outer!(Outer1 of Inner1);
outer!(Outer1x of Inner2);
outer!(Outer2 of Inner1,
    vf: Vec<f32> = vec![] => field, vq: Vec<u64> = vec![] => field, vv: Vec<Vec<i32>> = vec![] => field,
    in2: Inner1 = Inner1::default() => field, s2: String = "new".into() => field);

fn data(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn check<R: Record + DeserializeOwned + PartialEq + Debug>(case: &Value) {
    let bytes = data(case["file"].as_str().unwrap());
    let expected = case.get("correct").unwrap_or(case);
    let Some(value) = expected.get("value") else {
        return assert!(read::<R>(&bytes).is_err(), "{case}");
    };
    let message = read::<R>(&bytes).unwrap();
    assert_eq!(message.value, R::deserialize(value).unwrap(), "{case}");
    if let Some(extra) = expected["extra"].as_u64() {
        assert_eq!(
            (message.missing as u64, message.extra as u64),
            (expected["missing"].as_u64().unwrap(), extra)
        );
        let end =
            expected["end"].as_u64().unwrap_or_else(|| expected["pos"].as_u64().unwrap() + extra);
        assert_eq!(message.rest, &bytes[4 * end as usize..]);
    } else {
        let mut written = Vec::new();
        write(&message.value, &mut written).unwrap();
        assert_eq!(written, bytes, "{case}");
    }
}

#[test]
fn reference_messages_read_and_write() {
    let manifest: Value = serde_json::from_slice(&data("manifest.json")).unwrap();
    let cases: Vec<_> =
        ["written", "reads"].iter().flat_map(|list| manifest[list].as_array().unwrap()).collect();
    assert_eq!(cases.len(), 44);
    for case in cases {
        match case["schema"].as_str().unwrap() {
            "Outer1" => check::<Outer1>(case),
            "Outer1x" => check::<Outer1x>(case),
            _ => check::<Outer2>(case),
        }
    }
}

#[test]
fn invalid_values_are_not_written() {
    let refusal = |record: Outer1| {
        let mut bytes = vec![1];
        let error = write(&record, &mut bytes).unwrap_err();
        assert_eq!(bytes, [1]);
        error
    };
    let plain = Outer1::default;
    assert_eq!(refusal(Outer1 { f: f32::NAN, ..plain() }), Error::NotFinite);
    assert_eq!(
        refusal(Outer1 { e: Three(3), ..plain() }),
        Error::Enum { name: "Three", number: 3 }
    );
    assert_eq!(refusal(Outer1 { vu: vec![0; 65_537], ..plain() }), Error::Elements(65_537));
    for s in ["é", "a\0", &"a".repeat(257)] {
        assert_eq!(refusal(Outer1 { s: s.into(), ..plain() }), Error::String);
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Growing {
    text: Text,
    lists: Vec<Inner2>,
    added: Option<u32>,
    added_later: Option<u64>,
}

impl Record for Growing {
    fn visit(&mut self, v: &mut impl Visitor) -> Result<(), Error> {
        v.field(&mut self.text)?;
        v.field(&mut self.lists)?;
        v.field(&mut self.added)?;
        v.field(&mut self.added_later)
    }
}

#[test]
fn a_short_message_cannot_declare_endless_absent_elements() {
    let mut words = vec![502u32, 0, 100];
    words.extend([4, 0, 0, 0, 65_536].repeat(100));
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    assert_eq!(read::<Growing>(&bytes), Err(Error::Elements(65_537)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn text_and_optional_fields_round_trip(text: String, added: Option<u32>, added_later: Option<u64>) {
        let record = Growing { text: Text(text), lists: vec![], added, added_later };
        let mut bytes = Vec::new();
        if added.is_none() && added_later.is_some() {
            prop_assert_eq!(write(&record, &mut bytes), Err(Error::AfterAbsent));
        } else {
            write(&record, &mut bytes)?;
            prop_assert_eq!(read::<Growing>(&bytes)?.value, record);
        }
    }

    #[test]
    fn whatever_a_damaged_message_reads_as_is_stable(at in 0..176usize, byte: u8) {
        let mut bytes = data("fields/outer2_0.bin");
        bytes[at] = byte;
        if let Ok(message) = read::<Outer2>(&bytes) {
            let mut again = Vec::new();
            write(&message.value, &mut again)?;
            prop_assert_eq!(read::<Outer2>(&again)?.value, message.value);
        }
    }
}

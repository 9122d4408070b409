use packmat_kernels::attention::{
    Attention, Cache, CacheType, Heads, KeysAndValues, Pairs, Rotations,
};
use packmat_kernels::tensor::{DType, Ggml};
use packmat_kernels::{Error, Rows, RowsMut, Target};

#[test]
fn misfits_are_named() {
    #[track_caller]
    fn fails<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let rows = |count: usize, width: usize| Rows::new(&[0.0; 64][..count * width], width).unwrap();
    fails(Cache::new(CacheType::F32, 0, 8), "not 0 of 8");
    fails(Cache::new(CacheType::F32, 1, usize::MAX), "1 to 1024 numbers");
    let mut cache = Cache::new(CacheType::I8, 2, 4).unwrap();
    fails(cache.push(rows(1, 4), rows(1, 4)), "the keys is [1, 4], but must be [1, 8]");
    fails(cache.push(rows(1, 8), rows(2, 8)), "the values is [2, 8], but must be [1, 8]");
    cache.push(rows(1, 8), rows(1, 8)).unwrap();

    let attend = |attention: Attention<'_>, [count, width]: [usize; 2], out_len: usize| {
        attention.apply(rows(count, width), &cache, RowsMut::new(&mut vec![0.0; out_len], width)?)
    };
    fails(attend(Attention::full(), [1, 12], 12), "no multiple of the keys' 2 heads of 4");
    fails(attend(Attention::full(), [1, 8], 16), "the output is [2, 8]");
    fails(attend(Attention::causal(), [2, 8], 16), "push their keys and values first");
    fails(attend(Attention::full().padding(&[]), [1, 8], 8), "the padding has 0 values");
    for cap in [0.0, 1e-40, f32::MAX, f32::NAN] {
        fails(attend(Attention::full().soft_cap(cap), [1, 8], 8), "from 1e-10 to 1e10");
    }
    fails(attend(Attention::full().window(0), [1, 8], 8), "a window of 0");
    fails(attend(Attention::full().scale(f32::NAN), [1, 8], 8), "the scale NaN");
    fails(
        attend(Attention::full().mask(rows(1, 2)), [1, 8], 8),
        "the mask is [1, 2], but must be [1, 1]",
    );
    fails(attend(Attention::full().alibi(&[1.0]), [1, 8], 8), "the list of slopes has 1");
    fails(attend(Attention::full().sinks(&[1.0; 3]), [1, 8], 8), "the list of sinks has 3");
    attend(Attention::causal(), [0, 8], 0).unwrap();

    let heads = |dtype, shape, strides| Heads::strided(dtype, &[0; 64], shape, strides);
    fails(heads(DType::I8, [1, 1, 1], [1, 1]), "not i8");
    fails(heads(DType::Ggml(Ggml::Q8_0), [1, 1, 16], [0, 0]), "not whole blocks of 32");
    fails(heads(DType::F16, [2, 2, 8], [34, 16]), "64 bytes cannot hold");
    fails(heads(DType::F16, [usize::MAX, 1, 1], [0, 0]), "cannot lie 0 bytes apart");
    fails(heads(DType::F16, [3, 3, 1], [usize::MAX, usize::MAX]), "64 bytes cannot hold");
    fails(Heads::side_by_side(rows(1, 8), 3), "not whole heads of 3");
    let [two, three] = [2, 3].map(|tokens| Heads::side_by_side(rows(tokens, 4), 4).unwrap());
    fails(KeysAndValues::new(two, three), "the values' tokens and heads is [3, 1]");
    fails(KeysAndValues::new(two, two).unwrap().pick(&[0, 2]), "token 2 is picked");
    fails(KeysAndValues::from(&cache).pick(&[0]), "the caller's own");

    let rotations = Rotations::new(Pairs::Halves, &[1.0; 2], 0..1).unwrap();
    let turn = |len: usize, width: usize, head_len: usize| {
        rotations.apply(Target::default(), RowsMut::new(&mut vec![0.0; len], width)?, head_len)
    };
    fails(turn(8, 4, 4), "must be [1, 4]");
    fails(turn(6, 6, 4), "not whole heads of 4");
    fails(turn(6, 6, 3), "has no room for 2 pairs");
    let of_base = |base| Rotations::new(Pairs::Halves, &Rotations::frequencies(base, 4), 0..1);
    fails(of_base(0.0).map(drop), "the frequency inf");
    fails(Rotations::new(Pairs::Halves, &[1.0], 0..usize::MAX).map(drop), "memory");
}

//! Criterion's statistics for every case on every target: `cargo bench -p packmat-benches -- FILTER`.

use criterion::{Criterion, Throughput};
use packmat_kernels::Target;

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for case in packmat_benches::cases() {
        let mut group = criterion.benchmark_group(&case.name);
        let mut work = None;
        group.throughput(Throughput::Elements(case.amount as u64));
        for target in Target::supported() {
            group.bench_function(target.name(), |bencher| {
                let work = work.get_or_insert_with(&case.prepare);
                bencher.iter_custom(|iterations| {
                    packmat_benches::on_one_thread(|| {
                        packmat_benches::time(iterations, || work(target))
                    })
                });
            });
        }
    }
    criterion.final_summary();
}

//! Reading flags, refusing bad ones, and FLAGS.md.

use vmheap::{Config, Error, Heap};

use crate::support::{GIB, MIB, PAGE, config, logged, passes_in_subprocess};

fn read(name: &str, value: &str) -> Config {
    Config::from_vars([(name, value)]).unwrap()
}

/// The name, type and default in each row of the first table.
fn documented() -> Vec<[&'static str; 3]> {
    let lines = include_str!("../../FLAGS.md").lines().skip_while(|line| !line.starts_with("| `FLAGS_"));
    let cells =
        |line: &'static str| [1, 2, 3].map(|nth| line.split('|').nth(nth).unwrap().trim_matches([' ', '`']));
    lines.take_while(|line| line.starts_with('|')).map(cells).collect()
}

#[test]
fn flags_md_lists_every_flag_with_its_default() {
    let settings = Config::default().settings();
    let actual: Vec<_> = settings.iter().map(|it| (it.name, it.value.to_string())).collect();
    let listed = documented().into_iter().map(|[name, _, default]| (name, default.replace("unset", "")));
    assert_eq!(listed.collect::<Vec<_>>(), actual);
}

#[test]
fn each_flag_takes_the_type_that_flags_md_gives() {
    for [name, kind, _] in documented() {
        let (good, bad): (&[&str], &[&str]) = match kind {
            "boolean" => (&["true", "false"], &["2", "t", "yess", "1.0"]),
            "GiB, fractions allowed" | "number" => {
                (&["0", "0.5", "70"], &["-1", "nan", "inf", "70GB", "1,5"])
            }
            "whole MiB" => (&["2", "4096"], &["-1", "1.5", "16M", "18446744073709551615"]),
            "microseconds" => {
                (&["create=1,map=2,unmap=3,release=4,copy=5,copy_per_gib=6"], &["1", "map=-1", "mop=1"])
            }
            "whole number" => (&["0", "200000"], &["-1", "1.5", "1e6"]),
            "seconds, fractions allowed" => (&["0.5", "30"], &["0", "-1", "inf", "1e30", "30s"]),
            "folder" => (&["/some where"], &[]),
            _ => panic!("{name} has an unknown type: {kind}"),
        };
        for value in good {
            let setting = read(name, value).settings().into_iter().find(|it| it.name == name).unwrap();
            assert_eq!(&setting.value.to_string(), value);
        }
        for value in bad {
            let message = Config::from_vars([(name, value)]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name}={value} is not allowed: it must be ")), "{message}");
        }
    }
}

#[test]
fn each_flag_sets_its_own_field() {
    type Case = (&'static str, &'static str, fn(&mut Config));
    let cases: [Case; 17] = [
        ("enable_compact_mem", "0", |it| it.enable_compact = false),
        ("max_reserved_threshold_in_gb", "1.5", |it| it.max_reserved_threshold = Some(1536 * MIB)),
        ("cur_allocated_threshold_in_gb", "0", |it| it.cur_allocated_threshold = Some(0)),
        ("try_allocate", "0", |it| it.try_allocate = false),
        ("gpu_memory_limit_mb", "64", |it| it.memory_limit = Some(64 * MIB)),
        ("vmm_remap", "0", |it| it.remap = false),
        ("vmm_late_unmap", "0", |it| it.late_unmap = false),
        ("vmm_slack_ratio", "100", |it| it.slack_ratio = 100.0),
        ("vmm_chunk_size_in_mb", "8", |it| it.chunk_size = Some(8 * MIB)),
        ("vmm_small_pool_size_in_mb", "0", |it| it.small_threshold = 0),
        ("vmm_pre_alloc_in_mb", "6", |it| it.pre_alloc = 6 * MIB),
        ("vmm_prices", "map = 9, copy=1", |it| (it.prices.map, it.prices.copy) = (9.0, 1.0)),
        ("vmm_record_dir", "traces", |it| it.record_dir = Some("traces".into())),
        ("vmm_record_last_events", "7", |it| it.record_last_events = 7),
        ("vmm_exportable", "0", |it| it.exportable = false),
        ("vmm_share_dir", "/run/job", |it| it.share_dir = Some("/run/job".into())),
        ("vmm_share_timeout_in_s", "0.5", |it| it.share_timeout = std::time::Duration::from_millis(500)),
    ];
    assert_eq!(cases.len(), Config::default().settings().len());
    for (name, value, change) in cases {
        let mut expected = Config::default();
        change(&mut expected);
        assert_eq!(read(&format!("FLAGS_{name}"), value), expected);
    }
}

#[test]
fn values_are_read_as_people_write_them() {
    for (values, expected) in
        [(["1", "TRUE", " On ", "\"yes\""], true), (["0", "False", "'off'", "NO\r"], false)]
    {
        values.iter().for_each(|value| assert_eq!(read("FLAGS_vmm_remap", value).remap, expected));
    }
    for unset in ["", " ", "\"\""] {
        assert_eq!(read("FLAGS_vmm_chunk_size_in_mb", unset), Config::default());
    }
    assert_eq!(read("FLAGS_gpu_memory_limit_mb", "0"), Config::default());
}

#[test]
fn a_bad_combination_names_its_flag() {
    type Case = (fn(&mut Config), &'static str);
    let cases: [Case; 9] = [
        (
            |it| it.chunk_size = Some(3 * MIB),
            "FLAGS_vmm_chunk_size_in_mb=3 is not allowed: it must be a multiple of 2",
        ),
        (|it| it.chunk_size = Some(0), "FLAGS_vmm_chunk_size_in_mb=0 "),
        (|it| it.chunk_size = Some(2 * GIB), "FLAGS_vmm_chunk_size_in_mb=2048 "),
        (
            |it| it.pre_alloc = GIB + MIB,
            "FLAGS_vmm_pre_alloc_in_mb=1025 is not allowed: it must be at most 1024",
        ),
        (|it| it.memory_limit = Some(MIB), "FLAGS_gpu_memory_limit_mb=1 "),
        (|it| it.slack_ratio = f64::NAN, "FLAGS_vmm_slack_ratio=NaN "),
        (|it| it.prices.copy = -1.0, "FLAGS_vmm_prices="),
        (|it| it.capacity = Some(0), "capacity=0B "),
        (|it| it.capacity = Some(u64::MAX), "capacity="),
    ];
    for (change, start) in cases {
        let mut config = config(GIB, PAGE);
        change(&mut config);
        let error = Heap::host(config).unwrap_err();
        assert!(matches!(error, Error::Config(_)) && error.to_string().starts_with(start), "{error}");
    }
}

#[test]
fn only_names_that_look_meant_for_us_get_a_warning() {
    let warnings = |name| logged(|| assert_eq!(read(name, "0"), Config::default())).concat();
    for name in ["FLAGS_vmm_remapp", "flags_vmm_remap", "FLAG_vmm_remap", "FLAGS_vmm_rempa"] {
        assert_eq!(warnings(name), format!("WARN message={name} is ignored: did you mean FLAGS_vmm_remap?"));
    }
    assert!(warnings("FLAGS_native_compact").contains("one of Paddle's allocator flags"));
    for name in ["FLAGS_cudnn_deterministic", "CFLAGS", "PATH"] {
        assert_eq!(warnings(name), "");
    }
}

#[test]
fn the_heap_obeys_the_limit_and_fills_in_what_is_unset() {
    let thresholds = |config| {
        let config = Heap::sim(config).unwrap().config();
        assert!(config.chunk_size.is_some_and(|chunk| chunk % PAGE == 0));
        [config.max_reserved_threshold, config.cur_allocated_threshold].map(Option::unwrap)
    };
    assert_eq!(thresholds(Config::default().with_capacity(160 * GIB)), [70 * GIB, 55 * GIB]);
    assert_eq!(thresholds(read("FLAGS_gpu_memory_limit_mb", "80")), [70 * MIB, 55 * MIB]);

    let mut config = config(GIB, PAGE);
    (config.memory_limit, config.pre_alloc) = (Some(64 * MIB), 5 * MIB);
    let heap = Heap::sim(config).unwrap();
    assert_eq!((heap.memory_reserved(), heap.available().unwrap()), (6 * MIB, 64 * MIB));
    assert!(heap.try_alloc_batch(&[6 * MIB]));
}

#[test]
fn the_slack_and_the_remap_flag_choose_between_growing_and_remapping() {
    for (remap, slack_ratio, pages) in [(true, 0.0, 12), (true, 100.0, 16), (false, 0.0, 16)] {
        let mut config = config(GIB, PAGE);
        (config.remap, config.slack_ratio) = (remap, slack_ratio);
        let heap = Heap::sim(config).unwrap();
        let [_first, hole, _last] = [1, 4, 1].map(|pages| heap.alloc(pages * PAGE).unwrap());
        drop(hole);
        heap.alloc(10 * PAGE).unwrap();
        assert_eq!(heap.memory_reserved(), pages * PAGE);
    }
}

#[test]
fn only_from_env_reads_the_environment() {
    passes_in_subprocess(&[("FLAGS_gpu_memory_limit_mb", "64")], || {
        assert_eq!(Config::from_env().unwrap().memory_limit, Some(64 * MIB));
        assert_eq!(Heap::sim(Config::default()).unwrap().capacity(), 80 * GIB);
    });
}

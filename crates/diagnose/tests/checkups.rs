//! `doctor`'s verdicts on machines and environments that a test cannot make.

use oomless_diagnose::record::{Checkup, Driver, Gpu, Limits, Machine, Record};
use oomless_diagnose::{Bytes, Cause, Report, explain_checkup, explain_run};
use serde_json::{Value, json};

fn environment(torch: &str, others: &[Value]) -> Value {
    let trial = json!({"ending": "passed", "sees_gpu": false, "architectures": ["sm_75", "sm_80", "sm_90"]});
    let torch = json!({"name": "torch", "version": torch, "trial": trial});
    let packages = [&[torch], others].concat();
    json!({"python": {"executable": "python", "has_pip": true}, "cuda": 13, "packages": packages})
}

fn passing(name: &str, version: &str) -> Value {
    json!({"name": name, "version": version, "trial": {"ending": "passed"}})
}

fn server() -> Machine {
    let limits = Limits {
        machine: Bytes::mib(512 << 10),
        descriptors: Some(1024),
        mappings: Some(65_530),
        ..Limits::default()
    };
    Machine { limits, cores: 8, ..Machine::default() }
}

fn with_cards(cuda: u32, capability: (u32, u32), used_gib: &[u64]) -> Machine {
    let gpu = |(index, &used): (usize, &u64)| Gpu {
        index: index as u32,
        uuid: Some(format!("GPU-{index}abc")),
        capability: Some(capability),
        capacity: Bytes::mib(80 << 10),
        used: Bytes::mib(used << 10),
        ..Gpu::default()
    };
    let gpus = used_gib.iter().enumerate().map(gpu).collect();
    Machine { driver: Driver::Answered { cuda: Some(cuda), gpus }, ..server() }
}

fn judge(environment: &Value, machine: &Machine) -> Report {
    let checkup: Checkup = serde_json::from_value(environment.clone()).unwrap();
    explain_checkup(Ok(&checkup), machine)
}

fn commands(report: Report) -> Vec<String> {
    report.findings.into_iter().flat_map(|finding| finding.commands).collect()
}

#[test]
fn a_busy_card_is_a_finding_only_if_the_job_would_take_it() {
    let on = |visible: Option<&str>| {
        let machine = with_cards(13, (9, 0), &[70, 1, 60, 0]);
        let machine = Machine { visible: visible.map(str::to_owned), ..machine };
        commands(judge(&environment("2.16.0", &[]), &machine))
    };
    assert_eq!(on(None), ["export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,3"]);
    assert_eq!(
        on(Some("GPU-2a,3")),
        ["export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=3"]
    );
    for visible in ["1,0", "", "-1", "MIG-1"] {
        assert_eq!(on(Some(visible)), [""; 0], "{visible}");
    }
}

#[test]
fn a_card_or_driver_that_torch_cannot_use_gets_the_build_that_can() {
    for (driver, capability, build) in [
        (13, (6, 1), "cu126"),
        (13, (12, 0), "cu130"),
        (12, (12, 0), "cu128"),
        (12, (8, 6), "cu126"),
    ] {
        let report = judge(&environment("2.16.0", &[]), &with_cards(driver, capability, &[0]));
        assert!(commands(report)[0].ends_with(build), "{driver} {capability:?}");
    }
    assert_eq!(judge(&environment("2.16.0", &[]), &with_cards(13, (8, 6), &[0])).findings, []);
}

#[test]
fn a_vendors_own_pairs_and_unknown_releases_that_work_are_sound() {
    for (torch, name, version) in [
        ("2.6.0a0+df5bbc0.nv24.11", "torchvision", "0.20.0a0"),
        ("3.1.0", "torchcodec", "2.0.0"),
        ("2.19.0", "torchaudio", "2.11.0"),
    ] {
        assert_eq!(judge(&environment(torch, &[passing(name, version)]), &server()).findings, []);
    }
}

#[test]
fn a_torch_from_pytorchs_index_gets_its_torchvision_from_there() {
    let report = judge(&environment("2.5.1+cu118", &[passing("torchvision", "0.22.0")]), &server());
    let command = &commands(report)[0];
    assert!(command.contains("torchvision==0.20.1") && command.ends_with("/cu118"), "{command}");
}

#[test]
fn the_same_leaky_pyav_is_a_fault_on_many_cores_and_not_on_few() {
    let on = |cores: u64| {
        let trial = json!({"ending": "passed", "threads": {"started": cores, "left": cores}});
        let av = json!({"name": "av", "version": "12.3.0", "trial": trial});
        judge(&environment("2.5.1", &[av]), &Machine { cores, ..server() }).findings
    };
    assert_eq!(on(4), []);
    assert_eq!(on(128)[0].cause, Cause::DecoderExhaustion);
}

#[test]
fn a_segfault_is_laid_to_a_loaded_package_only_if_its_fault_could_crash() {
    let cause = |package: Value| {
        let name = package["name"].as_str().unwrap();
        let lines = [
            json!({"oomless_record": 1}),
            json!({"process": {"pid": 1, "versions": {name: package["version"]}}}),
            json!({"end": {"exit_code": 139, "signal": 11}}),
            json!({"checkup": environment("2.15.0", std::slice::from_ref(&package))}),
        ];
        let text = lines.map(|line| line.to_string()).join("\n");
        explain_run(&Record::read(text.as_bytes()).unwrap()).findings[0].cause
    };
    assert_eq!(cause(passing("torchcodec", "0.10.0")), Cause::AbiMismatch);
    assert_eq!(cause(passing("torchcodec", "0.17.0")), Cause::NotMemory);
    assert_eq!(cause(passing("torchvision", "0.28.0")), Cause::NotMemory);
    let no_ffmpeg =
        json!({"name": "torchcodec", "version": "0.17.0", "trial": {"ending": "raised"}});
    assert_eq!(cause(no_ffmpeg), Cause::NotMemory);
}

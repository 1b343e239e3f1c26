use std::fs;

use crate::support::{Folder, Run};

const TABLE: &str = "id,lower,upper,size\na,0,2,1024\nb,1,3,512\nc,2,4,1024\n";
const PLACED: &str = "id,lower,upper,size,offset\na,0,2,1024,0\nb,1,3,512,1024\nc,2,4,1024,0\n";
const KERNEL: &str = "target = 'sm_100a'\nbuffer = [{ name = 'sum', space = 'tensor', type = 'f32', shape = [128, 48] }]";

fn folder() -> Folder {
    let folder = Folder::empty();
    fs::write(folder.path("in.csv"), TABLE).unwrap();
    fs::write(folder.path("in.toml"), KERNEL).unwrap();
    folder
}

fn text(folder: &Folder, name: &str) -> String {
    fs::read_to_string(folder.path(name)).unwrap()
}

#[test]
fn a_csv_comes_back_with_offsets() {
    let folder = folder();
    let run = folder.run("plan in.csv --capacity 2KiB").ok();
    assert_eq!(
        (run.stdout.as_str(), run.stderr.as_str()),
        (PLACED, "shared memory: 1,536 of 2,048 bytes; proven optimal\n")
    );
    let piped =
        Run::of(folder.command("plan -").stdin(fs::File::open(folder.path("in.csv")).unwrap()));
    assert_eq!(piped.ok().stdout, PLACED);
    folder.run("plan in.csv -o in.csv --svg plan.svg --time-limit 0.5").ok();
    assert_eq!(text(&folder, "in.csv"), PLACED);
    assert!(text(&folder, "plan.svg").starts_with("<svg"));
}

#[test]
fn the_format_follows_the_flag_or_the_extension() {
    let folder = folder();
    assert!(
        folder
            .run("plan in.toml")
            .ok()
            .stdout
            .contains("tensor memory: 48 of 512 columns, 64 allocated")
    );
    assert!(
        folder
            .run("plan in.toml --format wgsl")
            .ok()
            .stdout
            .contains("const TENSOR_COLUMNS: u32 = 64u;")
    );
    assert_eq!(folder.run("plan in.toml -o plan.cuh --json").ok().json()["tensor_columns"], 64);
    assert!(text(&folder, "plan.cuh").contains("constexpr unsigned SUM_COLUMNS = 48;"));
    let json = folder.run("plan in.csv --target 90 --no-reuse --json").ok().json();
    assert_eq!(
        (json["shared_bytes"].as_u64(), json["target"].as_str()),
        (Some(2560), Some("sm_90"))
    );
}

#[test]
fn no_placement_exits_1_and_writes_nothing() {
    let folder = folder();
    let run = folder.run("plan in.csv --capacity 1500 -o out.csv --svg out.svg --json");
    assert_eq!((run.code, folder.file_count()), (Some(1), 2));
    assert_eq!(
        (run.json()["status"].as_str(), run.json()["shortfall"].as_u64()),
        (Some("cannot-fit"), Some(36))
    );
    assert!(run.stderr.contains("cannot fit") && run.stderr.contains("\"b\" (512)"), "{run:?}");
}

#[test]
fn bad_input_exits_2_and_loses_nothing() {
    let folder = folder();
    fs::write(folder.path("bad.csv"), format!("{TABLE}d,0,1,many\n")).unwrap();
    folder.run("plan bad.csv").refused(&["bad.csv", "line 5", "many"]);
    folder.run("plan missing.csv").refused(&["missing.csv"]);
    folder.run("plan in.csv --target sm_91").refused(&["--target", "sm_90"]);
    folder.run("plan in.csv --target cpu").refused(&["--target", "CPU"]);
    folder.run("plan in.csv --time-limit -1").refused(&["--time-limit", "seconds"]);
    folder.run("plan in.csv --json --format cuda").refused(&["--json", "--format"]);
    folder.run("plan in.csv -o nowhere/out.csv").refused(&["nowhere/out.csv"]);
    folder.run("plan in.toml -o out.csv --svg out.svg").refused(&["CSV cannot hold"]);
    folder.run("plan in.toml -o ./in.toml").refused(&["named twice"]);
    assert_eq!((text(&folder, "in.toml").as_str(), folder.file_count()), (KERNEL, 3));
}

#[test]
fn a_table_is_not_written_over_if_some_of_it_would_be_lost() {
    let folder = Folder::empty();
    for table in [
        "Notes\nid,lower,upper,size\na,0,2,8\n",
        "id,lower,upper,size\n# why\na,0,2,8\n",
        "id,lower,upper,,size\na,0,2,kept,8\n",
    ] {
        fs::write(folder.path("in.csv"), table).unwrap();
        folder.run("plan in.csv -o in.csv").refused(&["in.csv", "would lose"]);
        assert_eq!(text(&folder, "in.csv"), table);
        folder.run("plan in.csv -o out.csv").ok();
    }
}

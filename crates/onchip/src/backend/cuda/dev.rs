//! TEMPORARY tuning hooks.
use super::program::Declarations;
thread_local!(pub static KNOBS: std::cell::RefCell<String> = const { std::cell::RefCell::new(String::new()) });
pub fn knob(name: &str) -> Option<Vec<usize>> {
    KNOBS.with_borrow(|k| {
        k.split(' ').find_map(|p| {
            p.strip_prefix(name)?
                .strip_prefix('=')
                .map(|v| v.split(',').map(|n| n.parse().unwrap()).collect())
        })
    })
}
pub fn defines(mut d: Declarations) -> Declarations {
    for p in KNOBS.with_borrow(Clone::clone).split(' ').filter(|p| p.starts_with("X_")) {
        d = d.text(format!("#define {}", p.replace('=', " ")));
    }
    d
}
fn read(p: String) -> Option<&'static str> {
    std::fs::read_to_string(format!("{}/{p}", std::env::var("ONCHIP_DEV_SOURCES").ok()?))
        .ok()
        .map(|s| &*s.leak())
}
pub fn source(s: super::program::Source) -> &'static str {
    let (folder, file) = s.name.split_once('_').unwrap_or(("", ""));
    read(format!("{folder}/{file}.cu"))
        .or_else(|| read(format!("support/{}.cu", s.name)))
        .unwrap_or(s.text)
}
pub fn header(h: (&'static str, &'static str)) -> (&'static str, &'static str) {
    (
        h.0,
        ["common", "hopper", "mma", "cache"]
            .iter()
            .find_map(|f| read(format!("{f}/{}", h.0)))
            .unwrap_or(h.1),
    )
}

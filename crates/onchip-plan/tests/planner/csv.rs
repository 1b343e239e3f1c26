use onchip_plan::{Buffer, MAX_BUFFERS, MAX_INPUT_BYTES, Planner};

use crate::output::AWKWARD_NAMES;
use crate::support::{refused, solve};

fn solved(bytes: impl AsRef<[u8]>) -> String {
    Planner::from_csv(bytes).unwrap().solve().unwrap().to_csv().unwrap()
}

#[test]
fn alignment_is_honoured_under_each_of_its_names() {
    for name in ["alignment", "align", "Alignment (bytes)"] {
        assert_eq!(
            solved(format!("id,lower,upper,Size (Bytes),{name}\na,0,2,5,64\nb,0,2,3,64\n")),
            "id,lower,upper,size,alignment,offset\na,0,2,5,64,0\nb,0,2,3,64,64\n"
        );
    }
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let plain = "id,lower,upper,size\ncafé,0,2,2048\nb,1,3,16\n";
    let expected = "id,lower,upper,size,offset\ncafé,0,2,2048,0\nb,1,3,16,2048\n";
    let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(order).collect::<Vec<u8>>()
    };
    let texts = [
        plain.into(),
        format!("\u{feff}{plain}"),
        plain.replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        plain.replace(',', ";"),
        plain.replace(',', "\t"),
        plain.replace(',', " , "),
        plain.replace('\n', ",,\n,,,,,\n\n"),
        format!("sep=;\nBuffers, by size; draft\n\n{}", plain.replace(',', ";")),
        format!("# made by hand\n{plain}# the end"),
        "SIZE, \"Upper\", Id, lower\n\"2,048\",2,café,0\n16.0,3, \"b\",1".into(),
        "id;lower;upper;size\ncafé;0;2;2 KiB\nid;lower;upper;size\nb;1,0;3,00;16\n".into(),
    ];
    let encoded = [
        utf16(&format!("\u{feff}{plain}"), u16::to_le_bytes),
        utf16(plain, u16::to_be_bytes),
        plain.chars().map(|c| c as u8).collect(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        assert_eq!(solved(&bytes), expected, "{:?}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn optional_columns_are_honoured_and_others_kept() {
    let table = "id,note,lower,upper,size,alignment,offset,gaps\na,\"x, y\",0,6,10,,3,1-2 4-5@0:2\nb,=1+1,0,1,4,8,,\nc,,1,2,13,,,\n";
    let expected = "id,lower,upper,size,alignment,gaps,note,offset\n\
                    a,0,6,10,1,1-2 4-5@0:2,\"x, y\",3\nb,0,1,4,8,,'=1+1,16\nc,1,2,13,1,,,0\n";
    assert_eq!(solved(table), expected);
    assert_eq!(solved(expected), expected);
}

#[test]
fn any_name_comes_back_and_none_starts_a_formula() {
    let written = solve(AWKWARD_NAMES.map(|name| Buffer::bytes(name, 1))).to_csv().unwrap();
    assert!(written.contains("\n'=SUM(A1),") && written.contains("\n7,"), "{written}");
    let plan = Planner::from_csv(written).unwrap().solve().unwrap();
    assert_eq!(
        plan.placements().iter().map(|placed| placed.name()).collect::<Vec<_>>(),
        AWKWARD_NAMES
    );
}

#[test]
fn errors_name_the_line() {
    let rows = [
        ("b,0,1,ten", "line 5: size: \"ten\" is not a whole number"),
        ("b,-1,1,4", "line 5: lower: \"-1\" is negative"),
        ("b,0,1,1.05E+06", "line 5: size: \"1.05E+06\" may have been rounded"),
        ("b,0,1", "line 5: size is empty"),
        ("b,0,1,1,024", "line 5: it has 5 cells"),
        ("b,4,1,8", "line 5: buffer \"b\": its lifetime ends at 1"),
        ("a,0,1,8", "line 5: the id \"a\" is already on line 3"),
        ("\"b,0,1,8\nc,0,1,8", "line 5: lower is empty"),
    ];
    for (row, words) in rows {
        refused(
            Planner::from_csv(format!("Title\r\nid,lower,upper,size\r\na,0,1,8\r\n\r\n{row}\r\n")),
            words,
        );
    }
    refused(
        Planner::from_csv("id,lower,upper,size,gaps\na,0,9,1,3"),
        "line 2: cannot read the gap",
    );
    refused(Planner::from_csv("\nid,start,upper,size\n"), "line 2: the header lacks lower");
    refused(Planner::from_csv("id,lower,upper,size,Size\n"), "two columns named size");
    refused(Planner::from_csv("id,lower,upper,size,Alignment (B)\n"), "name it alignment");
    refused(Planner::from_csv("id,lower,upper,size,Byte alignment\n"), "name it alignment");
    refused(Planner::from_csv("a,0,1,8\n"), "no header");
    refused(
        Planner::from_csv("id,lower,upper,size\na,0,2,8\nb,1,3,4\nTotal,1,5,12"),
        "line 4: this row adds up",
    );
    refused(Planner::from_csv(" \n"), "empty");
    refused(Planner::from_csv(b"PK\x03\x04\x00\x00"), "not a text file");
}

#[test]
fn too_much_input_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_INPUT_BYTES + 1).unwrap();
    refused(Planner::from_file(file.path()), "limit of 32 MiB");
    refused(Planner::from_reader(std::io::repeat(b'x')), "limit of 32 MiB");
    let rows: String = (0..=MAX_BUFFERS).map(|id| format!("{id},0,1,1\n")).collect();
    refused(Planner::from_csv(format!("id,lower,upper,size\n{rows}")), "limit of 250000 buffers");
}

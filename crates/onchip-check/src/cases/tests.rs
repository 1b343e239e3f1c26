use std::collections::BTreeSet;

use onchip::DType::{BF16, F16, F32};

use super::*;

fn recipes(cases: Vec<Case>) -> Vec<Recipe> {
    let recipe = |case: Case| match case.kind {
        Kind::Attention(recipe) => Some(*recipe),
        _ => None,
    };
    cases.into_iter().filter_map(recipe).collect()
}

/// Each option's value, read back from the recipe, and how many values it must take.
fn options(recipe: &Recipe) -> Vec<(String, usize)> {
    let Recipe { options, staging, .. } = recipe;
    let (packed, (queries, keys)) = match &recipe.lengths {
        Lengths::Dense { queries, keys, .. } => (false, (*queries, *keys)),
        Lengths::Packed(lengths) => (true, *lengths.iter().max().unwrap()),
        Lengths::Cached(_) => unreachable!("the pairs are of plain attention"),
    };
    vec![
        (format!("dims {:?}", recipe.dims), 4),
        (format!("heads {:?}", recipe.heads), 3),
        (format!("lengths {:?}", queries.cmp(&keys)), 3),
        (format!("packed {packed} {}", staging.host_offsets), 3),
        (format!("causal {}", options.causal), 2),
        (format!("align {:?}", options.align), 2),
        (format!("window {:?}", options.window), 4),
        (format!("scale {:?}", options.scale), 3),
        (format!("softcap {:?}", options.softcap), 2),
        (format!("bias {:?}", recipe.bias), 4),
        (format!("mask {:?}", recipe.mask), 2),
        (format!("alibi {:?}", recipe.alibi.map(|(_, per_entry)| per_entry)), 3),
        (format!("sinks {}", recipe.sinks.is_some()), 2),
        (format!("dropout {} {}", options.dropout.is_some(), staging.stored_seed), 3),
        (format!("d_lse {}", recipe.d_lse), 2),
        (format!("deterministic {}", options.deterministic), 2),
        (format!("scratch {}", staging.scratch), 2),
        (format!("arrangement {:?}", staging.arrangement), 4),
    ]
}

/// The type and options of each case that has one of these types.
fn table(cases: Vec<Case>, dtypes: &[DType]) -> Vec<Vec<(String, usize)>> {
    let row = |recipe: &Recipe| {
        assert!(recipe.backward);
        [vec![(recipe.dtype.to_string(), dtypes.len())], options(recipe)].concat()
    };
    recipes(cases).iter().filter(|recipe| dtypes.contains(&recipe.dtype)).map(row).collect()
}

#[test]
fn every_pair_of_options_meets_in_all_three_types_and_in_16_bits_alone() {
    for dtypes in [&[BF16, F16, F32][..], &[BF16, F16]] {
        let rows = table(pairs::cases(), dtypes);
        for (a, (first, first_count)) in rows[0].iter().enumerate() {
            for (b, (second, second_count)) in rows[0].iter().enumerate().take(a) {
                let met: BTreeSet<_> = rows.iter().map(|row| (&row[a].0, &row[b].0)).collect();
                assert_eq!(met.len(), first_count * second_count, "{first} and {second}: {met:?}");
            }
        }
    }
}

#[test]
fn the_quick_cases_touch_every_option() {
    let quick = pairs::cases().into_iter().filter(|case| case.quick).collect();
    let rows = table(quick, &[BF16, F16]);
    for (option, (name, count)) in rows[0].iter().enumerate() {
        let values: BTreeSet<_> = rows.iter().map(|row| &row[option].0).collect();
        assert_eq!(values.len(), *count, "{name}");
    }
    assert!(all().iter().all(|case| !case.quick || !case.name.contains("huge/")));
}

#[test]
fn names_are_distinct() {
    let mut names = BTreeSet::new();
    for case in all() {
        assert!(!case.name.contains(' ') && names.insert(case.name.clone()), "{}", case.name);
    }
}

#[test]
fn a_gpu_has_few_kernels_to_compile() {
    for (serving, most) in [(false, 100), (true, 48)] {
        let cases: Vec<_> =
            all().into_iter().filter(|case| case.name.starts_with("serving/") == serving).collect();
        let keys = cases
            .iter()
            .filter(|case| !case.is_for_a_cpu())
            .flat_map(Case::attention_recipes)
            .map(Recipe::kernel_key);
        let kernels: BTreeSet<_> = keys.collect();
        println!("{} cases in {} variants", cases.len(), kernels.len());
        assert!(kernels.len() <= most, "{kernels:#?}");
    }
}

#[test]
fn the_quick_cases_touch_every_operation_of_a_layer() {
    let quick = all().into_iter().filter(|case| case.quick);
    let name = |case: Case| match case.kind {
        Kind::Layer(recipe) => Some(recipe.operation.name()),
        _ => None,
    };
    assert_eq!(quick.filter_map(name).collect::<BTreeSet<_>>().len(), 10);
}

#[test]
fn shortened_cases_keep_every_pair_of_options_and_every_group_but_the_huge() {
    let group = |case: &Case| case.name.split('/').next().unwrap().to_owned();
    let small: Vec<_> = all().into_iter().filter_map(|case| case.within(4_000_000)).collect();
    assert!(small.iter().all(|case| case.work() <= 4_000_000));
    let groups = |cases: &[Case]| cases.iter().map(group).collect::<BTreeSet<_>>();
    assert!(groups(&all()).difference(&groups(&small)).eq(["huge"]));
    assert_eq!(small.iter().filter(|case| group(case) == "pairs").count(), pairs::cases().len());
}

#[test]
fn a_shortened_case_is_found_by_the_name_that_is_listed() {
    let suite = crate::Suite { max_work: Some(1_000_000), ..Default::default() };
    let name = suite.case_names().into_iter().find(|name| name.ends_with("-shortened")).unwrap();
    assert_eq!(crate::Suite { filters: vec![name.clone()], ..suite }.case_names(), [name]);
}

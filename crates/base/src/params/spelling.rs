//! Finds the settings that were meant for a component, and that Open MPI would silently ignore.

use super::Owner;

/// The names that a parameter file sets, as `name = value` or as `--mca name value`.
pub fn names_in_file(text: &str) -> Vec<&str> {
    let mut names = Vec::new();
    let outside_comments = text.split("\n/*").enumerate().map(|(index, part)| {
        let commented = index > 0 || part.starts_with("/*");
        if commented { part.split_once("*/").map_or("", |(_, rest)| rest) } else { part }
    });
    for line in outside_comments.flat_map(str::lines).map(str::trim) {
        let words: Vec<_> = line.split_whitespace().collect();
        if line.starts_with('-') {
            let options = words.windows(2).filter(|pair| pair[0].trim_start_matches('-') == "mca");
            names.extend(options.map(|pair| pair[1]));
        } else if !line.starts_with(['#', '/']) {
            names.extend(line.split_once('=').map(|(name, _)| name.trim_end()));
        }
    }
    names
}

/// A warning if `name` looks like one of `owner`'s parameters and is none of the `known` ones.
pub fn misspelling(owner: Owner, known: &[&str], name: &str) -> Option<String> {
    let Owner { framework, component } = owner;
    let project = if framework == "btl" { "opal_" } else { "ompi_" };
    let exact = name.strip_prefix(project).unwrap_or(name);
    if known.iter().any(|short| owner.full_name(short) == exact) {
        return None;
    }
    let tidy = exact.to_ascii_lowercase().replace(['-', '.'], "_");
    let tidy = tidy.strip_prefix(&format!("{framework}_")).unwrap_or(&tidy);
    let typed = tidy.strip_prefix(&format!("{component}_"))?;
    // A word that was left out costs many edits, so names that hold what was typed come first.
    let nearest = known.iter().min_by_key(|short| {
        let edits = strsim::damerau_levenshtein(typed, short);
        (edits > 2 && !short.contains(typed), edits)
    })?;
    Some(format!(
        "{component}: {name} is not a parameter and is ignored; the nearest is {}",
        owner.full_name(nearest)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn suggestion(name: &str) -> Option<String> {
        let known = ["eager_limit", "rndv_eager_limit", "self", "shared_mem"];
        misspelling(Owner::MX, &known, name).map(|text| text.rsplit(' ').next().unwrap().into())
    }

    #[test]
    fn a_near_miss_gets_the_real_name() {
        for name in ["btl_mx_eagre_limit", "BTL_MX_EAGER_LIMIT", "mx_eager-limit", "btl_mx_eager"] {
            assert_eq!(suggestion(name).as_deref(), Some("btl_mx_eager_limit"), "{name}");
        }
    }

    #[test]
    fn real_names_and_those_of_other_components_pass() {
        for name in ["btl_mx_self", "opal_btl_mx_self", "btl_sm_eager_limit", "btl", "btl_mxm_x"] {
            assert_eq!(suggestion(name), None, "{name}");
        }
    }

    #[test]
    fn a_file_yields_the_names_outside_its_comments() {
        let text =
            "# no = 1\r\na = 1\r\n// no = 2\n/* no = 3\nno = 4 */\n b=x=y\n--mca c 1 -mca d 2";
        assert_eq!(names_in_file(text), ["a", "b", "c", "d"]);
    }
}

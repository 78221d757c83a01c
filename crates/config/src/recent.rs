//! The latest renderings of templates. Each reconcile of a Component needs them again, nearly always unchanged.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use crate::TemplateError;

const MAX_RENDERINGS: usize = 32;
/// A larger rendering is not kept, so that users cannot fill the memory.
const MAX_RENDERING_BYTES: usize = 64 << 10;

struct Rendering {
    source: String,
    vars: BTreeMap<String, String>,
    output: String,
}

thread_local! {
    static RENDERINGS: RefCell<VecDeque<Rendering>> = RefCell::default();
}

/// Calls `render` unless this thread has lately rendered the same source with the same vars.
pub fn get_or_render(
    source: &str,
    vars: &BTreeMap<String, String>,
    render: impl FnOnce() -> Result<String, TemplateError>,
) -> Result<String, TemplateError> {
    let known = RENDERINGS.with_borrow(|recent| {
        let same = recent.iter().find(|rendering| rendering.source == source && rendering.vars == *vars);
        same.map(|rendering| rendering.output.clone())
    });
    if let Some(output) = known {
        return Ok(output);
    }
    let output = render()?;
    let vars_bytes: usize = vars.iter().map(|(name, value)| name.len() + value.len()).sum();
    if source.contains("{{") && source.len() + vars_bytes + output.len() <= MAX_RENDERING_BYTES {
        RENDERINGS.with_borrow_mut(|recent| {
            recent.truncate(MAX_RENDERINGS - 1);
            recent.push_front(Rendering { source: source.into(), vars: vars.clone(), output: output.clone() });
        });
    }
    Ok(output)
}

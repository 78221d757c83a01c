//! Says where something else runs under a name in the Cluster's spec.

use ashlar_api::{
    Cluster,
    legacy::successors::{APECLOUD_MYSQL, APECLOUD_NOTICE},
};
use ashlar_runtime::Context;
use ashlar_shared::{
    lookup,
    versions::{Pattern, stands_in},
};

use super::{ComponentGroups, backups::template_of, schedules::method_for};

pub fn notices(ctx: &Context, cluster: &Cluster, groups: &ComponentGroups) -> Vec<String> {
    let mut notices = Vec::new();
    for (name, group) in groups {
        let chosen = &group.record().comp_def;
        let asked = lookup::spec(cluster, name).map_or("", |spec| &spec.component_def);
        if !Pattern::new(asked).matches(chosen)
            && ctx.get("", chosen).is_some_and(|chosen| stands_in(ctx, chosen, asked))
        {
            notices.push(if asked.starts_with(APECLOUD_MYSQL) {
                format!("{name}: {APECLOUD_NOTICE}")
            } else {
                format!("{name}: {asked} is not installed, so the built-in {chosen} runs in its place")
            });
        }
        let Some(backup) = &cluster.spec.backup else { continue };
        let Some(template) = template_of(ctx, group) else { continue };
        for asked in [&backup.method, &backup.continuous_method] {
            let used = method_for(template, asked);
            if used != asked {
                notices.push(format!("{name}: the backup method {asked} runs as {used}"));
            }
        }
    }
    notices
}

//! VolumeExpansion requests: raises the size in the Cluster's volume claim templates, and follows the PVCs.

use ashlar_api::{
    Cluster, Reason, Wait,
    keys::label,
    operations::{OpsRequest, Progress, VolumeExpansion, VolumeSize},
};
use ashlar_kinds::AnyObject;
use ashlar_shared::{index, lookup, quantity};
use k8s_openapi::{
    api::{core::v1::PersistentVolumeClaim as Claim, storage::v1::StorageClass},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{Operation, progress::Observation, time};

const STORAGE: &str = "storage";
const TIMEOUT_SECONDS: i64 = 30 * 60;

pub fn apply(request: &OpsRequest, cluster: &mut Cluster, expansion: &VolumeExpansion) -> Result<(), Wait> {
    let name = &expansion.component_name;
    let templates = &mut lookup::spec_mut(cluster, name)?.settings.volume_claim_templates;
    for size in &expansion.volume_claim_templates {
        let known: Vec<&str> = templates.iter().map(|template| template.name.as_str()).collect();
        let fault = request.key().invalid(format!("{name} has no volume {:?}; it has {known:?}", size.name));
        let spec =
            templates.iter_mut().find(|template| template.name == size.name).ok_or(fault)?.spec.get_or_insert_default();
        spec.resources
            .get_or_insert_default()
            .requests
            .get_or_insert_default()
            .insert(STORAGE.into(), size.storage.clone());
    }
    Ok(())
}

fn capacity(claim: &Claim) -> Option<&Quantity> {
    claim.status.as_ref()?.capacity.as_ref()?.get(STORAGE)
}

impl<'a> Operation<'_, 'a> {
    /// The PVCs to expand. Leaves out those of removed pods, and those that an instance template sizes itself.
    fn claims(&self) -> Vec<(&'a Claim, &'a VolumeSize)> {
        let mut found = Vec::new();
        for expansion in &self.request.spec.volume_expansion {
            for component in lookup::components(self.ctx, self.cluster, &expansion.component_name) {
                let settings = &component.spec.settings;
                let pods = ashlar_shared::ordinals::of_component(self.ctx, component).unwrap_or_default();
                for claim in self.ctx.list::<Claim>(&index::instance_set(component.namespace(), component.name())) {
                    let volume = claim.label(label::CLAIM_TEMPLATE);
                    let template = claim.label(label::INSTANCE_TEMPLATE);
                    let mut overrides = settings
                        .instances
                        .iter()
                        .filter(|instance| instance.variation.name == template)
                        .flat_map(|instance| &instance.volume_claim_templates);
                    let is_included = pods.iter().any(|pod| pod.name == claim.label(label::POD))
                        && !overrides.any(|other| other.name == volume);
                    let size = expansion.volume_claim_templates.iter().find(|size| size.name == volume);
                    if is_included && let Some(size) = size {
                        found.push((claim, size));
                    }
                }
            }
        }
        found
    }

    pub fn check_volumes(&self) -> Result<(), Wait> {
        for (claim, size) in self.claims() {
            let Some(actual) = capacity(claim) else { continue };
            let class = claim
                .spec
                .as_ref()
                .and_then(|spec| self.ctx.get::<StorageClass>("", spec.storage_class_name.as_ref()?));
            let wanted = quantity::whole(&size.storage);
            let current = quantity::whole(actual);
            // A provider may give more than was asked for.
            let asked = claim
                .spec
                .as_ref()
                .and_then(|spec| quantity::whole(spec.resources.as_ref()?.requests.as_ref()?.get(STORAGE)?));
            if wanted < current.min(asked) {
                let wait = claim.key().invalid(format!("it has {}, and cannot shrink to {}", actual.0, size.storage.0));
                return Err(wait.with_remedy(format!("Ask for {} or more.", actual.0)));
            }
            if let Some(class) = class.filter(|class| wanted > current && class.allow_volume_expansion != Some(true)) {
                let wait = class.key().invalid(format!(
                    "it does not allow expansion, so {} stays at {}",
                    claim.name(),
                    actual.0
                ));
                return Err(wait.with_remedy("Set allowVolumeExpansion on it, if its provisioner can do that."));
            }
        }
        Ok(())
    }

    pub fn observe_claims(&mut self) -> Result<Vec<Observation>, Wait> {
        let mut observations = Vec::new();
        for (claim, size) in self.claims() {
            let status = claim.status.clone().unwrap_or_default();
            let is_grown = capacity(claim).and_then(quantity::whole) >= quantity::whole(&size.storage);
            let is_this_size =
                status.allocated_resources.as_ref().and_then(|allocated| quantity::whole(allocated.get(STORAGE)?))
                    == quantity::whole(&size.storage);
            let is_refused = is_this_size
                && status.allocated_resource_statuses.iter().flatten().any(|(_, state)| state.ends_with("Infeasible"));
            if !is_grown && (is_refused || self.ctx.has_elapsed(time(&self.status.start_timestamp), TIMEOUT_SECONDS)) {
                let cause = status
                    .conditions
                    .iter()
                    .flatten()
                    .find_map(|condition| condition.message.as_deref())
                    .unwrap_or("nothing has come of it in 30 minutes");
                let wait =
                    claim.key().wait(Reason::VolumeResizing, format!("it cannot grow to {}: {cause}", size.storage.0));
                return Err(wait.with_remedy(format!(
                    "Ask for {} again, or for less than now.",
                    capacity(claim).map_or("its size", |quantity| &quantity.0)
                )));
            }
            let progress = if is_grown { Progress::Succeed } else { Progress::Processing };
            observations.push(Observation { component: lookup::name_of(claim).into(), object: claim.key(), progress });
        }
        Ok(observations)
    }
}

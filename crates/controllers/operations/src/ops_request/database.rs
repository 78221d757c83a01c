//! A Restore request for one database. It creates a Restore and follows it, and never waits in the queue.

use ashlar_api::{
    Reason,
    backup::{BackupRef, Restore, RestorePhase, RestoreSpec, RestoredDatabase},
    keys::label,
    names,
    operations::{OpsPhase, OpsRequest, RestoreOps},
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, Event, digest::digest};

use super::{Halt, Operation, Step, exceeded_timeout, now};

fn restore_name(request: &OpsRequest) -> String {
    format!("{}-database-{:.8}", request.spec.cluster_name, digest(&request.uid()))
}

/// What the copy lacks, if the request is for one database.
pub fn notice(ctx: &Context, request: &OpsRequest) -> Option<String> {
    request.spec.restore.as_ref()?.database.as_ref()?;
    let restore = ctx.get::<Restore>(request.namespace(), &restore_name(request))?;
    let step = restore.status.as_ref()?.actions.as_ref()?.prepare_data.first()?;
    Some(step.message.clone()).filter(|message| !message.is_empty())
}

impl Operation<'_, '_> {
    pub(super) fn restore_database(&mut self, requested: &RestoreOps) -> Step<OpsPhase> {
        let request = self.request;
        let name = restore_name(request);
        let key = Key::new(Kind::Restore, request.namespace(), &name);
        let Some(restore) = self.ctx.get::<Restore>(&key.namespace, &name) else {
            if request.spec.cancel {
                return Err(Halt::End(OpsPhase::Cancelled, request.key().wait(Reason::Overtaken, "it was cancelled")));
            }
            if self.status.start_timestamp.is_some() {
                return Err(Halt::End(OpsPhase::Aborted, key.wait(Reason::Overtaken, "it was deleted")));
            }
            return self.create_restore(requested, &key);
        };
        if self.status.start_timestamp.is_none() {
            self.status.start_timestamp = now(self.ctx);
            return Ok(OpsPhase::Running);
        }
        let is_late = exceeded_timeout(self.ctx, request, self.status).is_some();
        let wait = restore.status.as_ref().and_then(|status| status.waits.first().cloned());
        let wait = wait.unwrap_or(key.wait(Reason::Reconciling, "it is starting"));
        match restore.phase() {
            RestorePhase::Completed => Ok(OpsPhase::Succeed),
            RestorePhase::Failed => Err(wait.with_remedy("Remove the cause, and ask again.").into()),
            _ if request.spec.cancel || is_late => {
                self.status.cancel_timestamp = self.status.cancel_timestamp.take().or(now(self.ctx));
                self.ctx.delete(restore, None);
                Err(Halt::Wait(ashlar_shared::deletion::terminating(restore)))
            }
            _ => Err(Halt::Wait(wait)),
        }
    }

    fn create_restore(&mut self, requested: &RestoreOps, key: &Key) -> Step<OpsPhase> {
        let source = self.source(requested)?;
        source.check_has_databases()?;
        let choice = requested.database.clone().unwrap_or_default();
        let database = RestoredDatabase {
            instance_set_name: names::join(self.cluster.name(), self.receiving_component(&source)?),
            target_name: if choice.target_name.is_empty() { choice.name.clone() } else { choice.target_name },
            name: choice.name,
        };
        let backup = source.top.backup;
        let spec = RestoreSpec {
            backup: BackupRef {
                name: backup.name().into(),
                namespace: backup.namespace().into(),
                ..Default::default()
            },
            database: Some(database),
            env: requested.env.clone(),
            parameters: requested.parameters.clone(),
            restore_time: source.time_text(),
            ..Default::default()
        };
        let own = labels([(label::MANAGED_BY, label::MANAGER), (label::INSTANCE, self.cluster.name())]);
        let restore = Restore { metadata: self.request.child(&key.name, own), spec, status: None };
        self.ctx.create(&restore, Some(Event::normal("Created", format!("created {key}"))));
        Err(Halt::Acting)
    }
}

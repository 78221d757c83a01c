//! What a restore is made from: a Backup, and for a log or an increment those under it.

use ashlar_api::{
    Reason,
    backup::{ActionSet, Backup, BackupPhase, BackupStatus, SelectedTarget},
    keys::annotation,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts,
    restore_request::{LATEST, RestoreRequest, is_latest, parse_time},
};
use jiff::Timestamp;

use crate::backup::{Step, Stop, action_set, definitions, is_log, moment::Moment, window};

const MAX_ANCESTORS: usize = 1000;

#[derive(Clone, Copy)]
pub struct Layer<'a> {
    pub backup: &'a Backup,
    pub status: &'a BackupStatus,
    pub set: &'a ActionSet,
    /// For an increment, the full backup. For a log, the backup that it goes on from.
    pub base: Option<&'a Backup>,
}

pub struct Source<'a> {
    /// The one that was asked for.
    pub top: Layer<'a>,
    /// Those whose steps run, lowest first.
    pub layers: Vec<Layer<'a>>,
    pub time: Option<Timestamp>,
    /// All of the log is asked for, and `time` is as far as its status shows it.
    pub is_latest: bool,
}

impl<'a> Layer<'a> {
    fn of(ctx: &Context<'a>, backup: &'a Backup) -> Step<Self> {
        let key = backup.key();
        let phase = backup.phase();
        match backup.status.as_ref() {
            Some(status) if phase == BackupPhase::Failed => {
                Err(Stop::Fail(key.wait(Reason::BackupFailed, format!("it has failed: {}", status.failure_reason))))
            }
            // It is kept for a restore that has begun, and of no use to a later one.
            Some(status)
                if backup.is_terminating()
                    && (status.completion_timestamp.is_none() && !is_log(backup)
                        || super::reading(ctx, backup).is_none()) =>
            {
                Err(Stop::Fail(ashlar_shared::deletion::terminating(backup)))
            }
            Some(status)
                if matches!(phase, BackupPhase::Completed | BackupPhase::Deleting)
                    || is_log(backup) && phase != BackupPhase::New =>
            {
                Ok(Self { backup, status, set: action_set(ctx, backup)?, base: None })
            }
            _ => Err(key.wait(Reason::Predecessor, "it is not complete yet").into()),
        }
    }

    fn needs_base(&self) -> bool {
        self.set.spec.restore.as_ref().is_none_or(|steps| steps.base_backup_required)
    }

    /// With the full backup under it, if it is an increment that needs one restored first.
    fn stack(self, ctx: &Context<'a>) -> Step<Vec<Self>> {
        if self.status.base_backup_name.is_empty() {
            return Ok(vec![self]);
        }
        self.ancestors(ctx)?;
        let base = ctx.require(self.backup.namespace(), &self.status.base_backup_name)?;
        let under = self.needs_base().then(|| Self::of(ctx, base)).transpose()?;
        Ok(under.into_iter().chain([Self { base: Some(base), ..self }]).collect())
    }

    /// The increments between this one and its full backup, oldest first.
    pub fn ancestors(&self, ctx: &Context<'a>) -> Step<Vec<&'a str>> {
        let mut names = Vec::new();
        let mut parent = &self.status.parent_backup_name;
        while !parent.is_empty() && *parent != self.status.base_backup_name && names.len() < MAX_ANCESTORS {
            names.insert(0, parent.as_str());
            parent = &Self::of(ctx, ctx.require(self.backup.namespace(), parent)?)?.status.parent_backup_name;
        }
        Ok(names)
    }

    /// A backup of one target answers to any name.
    pub fn target(&self, name: &str) -> Step<&'a SelectedTarget> {
        let all = Vec::from_iter(self.status.all_targets());
        all.iter().copied().find(|it| all.len() == 1 || it.target.name == name).ok_or_else(|| {
            let known = Vec::from_iter(all.iter().map(|it| it.target.name.as_str())).join(", ");
            Stop::Fail(self.backup.key().invalid(format!("it has no target {name:?}; it has {known}")))
        })
    }
}

impl<'a> Source<'a> {
    pub fn find(ctx: &Context<'a>, reader: &str, namespace: &str, name: &str, time: &str) -> Step<Self> {
        let backup = match namespace {
            _ if namespace.is_empty() || namespace == reader => ctx.require::<Backup>(reader, name)?,
            _ => ctx
                .get::<Backup>(namespace, name)
                .filter(|backup| accounts::allows(*backup, reader))
                .ok_or_else(|| accounts::not_allowed(&Key::new(Kind::Backup, namespace, name), reader))?,
        };
        let top = Layer::of(ctx, backup)?;
        let invalid = |fault: String| Stop::Fail(backup.key().invalid(fault));
        if top.set.spec.restore.as_ref().is_none_or(|it| it.prepare_data.is_none() && it.post_ready.is_empty()) {
            return Err(invalid(format!("{} has no step to restore it with", top.set.key())));
        }
        match (is_log(backup), time.trim().is_empty()) {
            (false, true) => return Ok(Self { top, layers: top.stack(ctx)?, time: None, is_latest: false }),
            (false, false) => {
                return Err(invalid("it is not the archive of a log, so it takes no time to restore to".into()));
            }
            (true, _) => {}
        }
        let stretches = window::Stretch::all(ctx, backup, top.status, top.set);
        let windows = window::describe(&stretches);
        let lack = || {
            invalid(format!(
                "it needs a time with a zone, such as 2026-01-31T09:30:00Z, or {LATEST}, and has {time:?}; {windows}"
            ))
        };
        let is_latest = is_latest(time);
        let time = match stretches.iter().rev().find_map(window::Stretch::window) {
            _ if !is_latest => parse_time(time).ok_or_else(lack)?,
            Some(last) => last.end,
            None => return Err(Stop::Fail(backup.key().wait(Reason::OutsideWindow, windows))),
        };
        let Some(stretch) =
            stretches.iter().find(|it| it.window().is_some_and(|it| (it.start..=it.end).contains(&time)))
        else {
            let wait = backup.key().wait(Reason::OutsideWindow, format!("it cannot restore to {time}: {windows}"));
            let is_ahead = stretches.last().is_some_and(|last| last.span.end < time && last.base_for(time).is_some());
            let is_coming = backup.phase() == BackupPhase::Running && time <= ctx.now() && is_ahead;
            return Err(if is_coming { wait.into() } else { Stop::Fail(wait.with_remedy("Choose a time within it.")) });
        };
        let top = Layer { base: stretch.base_for(time).map(|(_, base)| base).filter(|_| top.needs_base()), ..top };
        let mut layers = match top.base.filter(|_| !top.set.flag(annotation::SKIPS_BASE)) {
            Some(base) => Layer::of(ctx, base)?.stack(ctx)?,
            None => Vec::new(),
        };
        layers.push(top);
        Ok(Self { top, layers, time: Some(time), is_latest })
    }

    /// Whether the worker finds the end of the log by itself. An add-on's steps are given a time, which must not move.
    pub fn is_open_ended(&self) -> bool {
        self.is_latest && definitions::is_built_in(self.top.set)
    }

    /// The time, in a form that means the same data in every later pass.
    pub fn time_text(&self) -> String {
        if self.is_open_ended() { LATEST.into() } else { self.time.map(|time| time.to_string()).unwrap_or_default() }
    }

    pub fn moment(&self) -> Moment<'a> {
        match self.time {
            Some(time) => Moment::in_log(self.top.backup, self.top.base, time, self.is_latest),
            None => Moment::of(self.top.backup),
        }
    }

    /// `wish` has the user's variables and parameters.
    pub fn order(&self, target: &SelectedTarget, wish: &RestoreRequest) -> RestoreRequest {
        let top = self.top;
        let steps = || self.layers.iter().filter_map(|layer| Some((layer, layer.set.spec.restore.as_ref()?)));
        let filling = steps().filter(|(_, steps)| steps.prepare_data.is_some());
        let volumes =
            filling.flat_map(|(layer, _)| &layer.status.backup_method).flat_map(|it| &it.basics.target_volumes);
        let volumes = volumes.flat_map(|it| it.volumes.iter().chain(it.volume_mounts.iter().map(|mount| &mount.name)));
        let has_own_files =
            |pod: &&String| crate::backup::part::relative_path(top.status, target, pod).ends_with(pod.as_str());
        RestoreRequest {
            namespace: top.backup.namespace().into(),
            name: top.backup.name().into(),
            time: self.time_text(),
            target: target.target.name.clone(),
            volumes: volumes.cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            pods: target.selected_target_pods.iter().filter(has_own_files).cloned().collect(),
            is_for_first_pod: top.set.flag(annotation::RESTORES_ONE),
            inherits_passwords: !definitions::is_built_in(top.set),
            has_later_steps: steps().any(|(_, steps)| !steps.post_ready.is_empty()),
            ..wish.clone()
        }
    }
}

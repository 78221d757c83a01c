//! The topology controllers under faults, with a broker that is changed by hand, wiped, and down at times.

mod desired;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use ashlar_api::topology::{EntityId, EntityKind};
use ashlar_model::{Broker, JournalEntry, World, is_terminating, key_of};
use ashlar_planner::{Family, Key, Kind, broker::Entity};
use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use self::desired::{DEAD, Desired, LIVE};

struct Run {
    world: World,
    rng: Rng,
    desired: Desired,
    /// The watch that lags for now, and for how many more steps.
    lagging: (Kind, u32),
    narration: Vec<String>,
    journal_read: usize,
}

fn queue(vhost: &str, name: &str) -> EntityId {
    EntityId::new(EntityKind::Queue, vhost, name)
}

fn classic(auto_delete: bool) -> Entity {
    Entity::Queue { r#type: None, durable: true, auto_delete, arguments: Default::default() }
}

impl Run {
    fn new(mut rng: Rng, desired: Option<Desired>) -> Result<Self> {
        let world = World::new(Timestamp::from_second(1_800_000_000)?, "cluster.local")?;
        let desired = desired.unwrap_or(Desired::new(&mut rng));
        let mut run = Self { world, rng, desired, lagging: (Kind::Queue, 0), narration: Vec::new(), journal_read: 0 };
        run.world.brokers.at(DEAD).is_down = true;
        run.wipe();
        run.apply_desired(desired).map(|()| run)
    }

    fn broker(&mut self) -> &mut Broker {
        self.world.brokers.at(LIVE)
    }

    /// A new broker, with a queue that no manifest declares.
    fn wipe(&mut self) {
        *self.broker() = Broker::default();
        self.broker().insert(&queue("/", "by-hand"), classic(false));
    }

    fn narrate(&mut self, what: String) {
        let entries = &self.world.journal[std::mem::replace(&mut self.journal_read, self.world.journal.len())..];
        self.narration.extend(entries.iter().map(|entry| format!("   {entry:?}")).chain([what]));
    }

    fn apply_desired(&mut self, desired: Desired) -> Result<()> {
        self.narrate(format!("the user asks for {desired:?}"));
        self.desired = desired;
        for (manifest, is_wanted) in desired.manifests() {
            if is_wanted {
                self.world.apply(&manifest)?;
            } else {
                self.world.server.delete(&key_of(&manifest).context("no key")?);
            }
        }
        Ok(())
    }

    fn play(&mut self) -> Result<()> {
        if self.rng.bool() {
            self.settle()?;
        }
        for _ in 0..self.rng.u32(1..=8) {
            self.inject_fault()?;
            (0..[3, 30, 150, 600][self.rng.usize(..4)]).for_each(|_| self.step());
            ensure!(
                self.broker().deleted_with_messages.is_empty(),
                "{:?} was deleted with its messages",
                self.broker().deleted_with_messages
            );
        }
        self.settle()?;
        // An object that was applied while its namesake was being deleted is gone too, so apply all again.
        self.apply_desired(self.desired)?;
        self.settle()?;
        ensure!(
            self.broker().deleted_with_messages.is_empty(),
            "{:?} was deleted with its messages",
            self.broker().deleted_with_messages
        );
        self.broker().with_messages.clear();
        self.pass_time()?;

        self.check_statuses()?;
        let mut undisturbed = Self::new(Rng::with_seed(0), Some(self.desired))?;
        undisturbed.settle()?;
        super::outcome::compare(&self.facts(), &undisturbed.facts())?;
        self.check_fixed_point()?;
        self.delete_everything()?;
        super::safety::check_permissions(&self.world)
    }

    fn settle(&mut self) -> Result<()> {
        self.narrate("the faults stop".into());
        self.broker().is_down = false;
        self.world.settle()
    }

    fn pass_time(&mut self) -> Result<()> {
        self.world.server.now += SignedDuration::from_secs(30);
        self.settle()
    }

    fn inject_fault(&mut self) -> Result<()> {
        let held: Vec<EntityId> = self
            .broker()
            .entities
            .keys()
            .filter(|id| !id.name.starts_with("amq.") && id.name != "by-hand")
            .cloned()
            .collect();
        let victim = self.rng.choice(held).filter(|id| *id != EntityId::vhost("/"));
        match (self.rng.u8(..12), victim) {
            (0..=1, Some(id)) => {
                self.narrate(format!("someone deletes {id}"));
                self.broker().remove(&id);
            }
            (2, _) if self.broker().entities.contains_key(&EntityId::vhost("app")) => {
                self.narrate("someone makes the queue plain in another way".into());
                self.broker().remove(&queue("app", "plain"));
                self.broker().insert(&queue("app", "plain"), classic(true));
            }
            (3, _) => {
                self.narrate("the broker is wiped".into());
                self.wipe();
            }
            (4, _) => {
                self.broker().is_down ^= true;
                self.narrate("the broker goes down, or comes back".into());
            }
            (5, _) => {
                let own = [
                    (Kind::Secret, "generated-user-credentials"),
                    (Kind::Binding, "sales-binding-0"),
                    (Kind::User, "imported"),
                ];
                let (kind, name) = own[self.rng.usize(..own.len())];
                self.narrate(format!("someone deletes {kind} {name}"));
                self.world.server.delete(&Key::new(kind, "default", name));
            }
            (6..=7, _) => self.fill(),
            _ => {
                let desired = self.desired.edited(&mut self.rng);
                self.apply_desired(desired)?;
            }
        }
        Ok(())
    }

    fn fill(&mut self) {
        self.narrate("messages come".into());
        let broker = self.broker();
        broker.with_messages = broker.entities.keys().filter(|id| id.kind == EntityKind::Queue).cloned().collect();
    }

    fn step(&mut self) {
        let index = self.rng.usize(..64);
        let is_lost = self.rng.u8(..30) == 0;
        let kinds =
            || Kind::ALL.iter().copied().filter(|kind| ashlar_planner::registry().reads(Family::Topology, *kind));
        self.lagging.1 = self.lagging.1.saturating_sub(1);
        match self.rng.u16(..1000) {
            0..300 => _ = self.world.operator.plan(&self.world.server),
            300..520 => _ = self.world.write(index, is_lost),
            520..800 => _ = self.world.step_broker_request(index, is_lost),
            800..900 => {
                for kind in kinds().filter(|kind| self.lagging.1 == 0 || *kind != self.lagging.0) {
                    self.world.operator.deliver(kind, self.rng.usize(..8), self.rng.u8(..4) == 0, &self.world.server);
                }
            }
            900..920 => self.world.server.collect_garbage(),
            920..988 => self.world.server.now += SignedDuration::from_millis(self.rng.i64(0..3000)),
            988..991 => {
                self.narrate("the operator crashes".into());
                self.world.restart_operator();
            }
            _ => self.lagging = (self.rng.choice(Vec::from_iter(kinds())).unwrap_or(Kind::Queue), self.rng.u32(..200)),
        }
    }

    fn objects(&self) -> impl Iterator<Item = (&Key, &serde_json::Value)> {
        self.world.server.all().filter(|(key, _)| key.kind.is_topology())
    }

    fn check_statuses(&self) -> Result<()> {
        for (key, object) in self.objects() {
            let status = &object["status"];
            let is_ready =
                status["waits"].is_null() && status["observedGeneration"] == object["metadata"]["generation"];
            // A queue that differs and has a binding is left to the user.
            let expected_reason = match key.name.as_str() {
                "unlucky" => "BrokerUnreachable",
                "plain" | "twin" => "BrokerDiffers",
                _ => "",
            };
            ensure!(
                status["waits"][0]["reason"] == expected_reason || is_ready && key.name != "unlucky",
                "{key} is {status}"
            );
        }
        Ok(())
    }

    /// What the broker holds, without the generated name and password.
    fn facts(&mut self) -> BTreeMap<String, String> {
        let status = |kind, name| {
            self.world.server.get(&Key::new(kind, "default", name)).map(|it| it["status"].clone()).unwrap_or_default()
        };
        let generated = status(Kind::User, "generated")["username"].clone();
        let is_left = status(Kind::Queue, "plain")["waits"].is_array();
        let fact = |(id, entity): (&EntityId, &Entity)| match id {
            _ if generated == id.user => {
                (EntityId { user: "generated".into(), ..id.clone() }.to_string(), String::new())
            }
            _ if is_left && *id == queue("app", "plain") => {
                (id.to_string(), json!(classic(false)).to_string().replace("null", "\"classic\""))
            }
            _ => (id.to_string(), json!(entity).to_string()),
        };
        self.broker().entities.iter().map(fact).collect()
    }

    /// A new operator, which remembers nothing, changes nothing.
    fn check_fixed_point(&mut self) -> Result<()> {
        let before = (self.world.server.version(), self.world.journal.len());
        self.world.restart_operator();
        self.pass_time()?;
        let writes = &self.world.server.log[before.0 as usize..];
        let entries = &self.world.journal[before.1..];
        let written = writes.iter().find(|change| !["unlucky", "plain", "twin"].contains(&change.key.name.as_str()));
        ensure!(
            written.is_none() && entries.is_empty(),
            "a new operator did {entries:?}, and wrote {:?}",
            written.map(|it| &it.object)
        );
        Ok(())
    }

    /// As when the namespace goes: in any order, and sometimes with the way into the broker.
    fn delete_everything(&mut self) -> Result<()> {
        // A queue that someone made with other settings is not the operator's to delete.
        let was_foreign = self.objects().any(|(key, it)| key.name == "plain" && it["status"]["waits"].is_array());
        self.fill();
        self.narrate("the user deletes everything".into());
        let keeps_login = self.rng.u8(..4) > 0;
        let is_deleted = |key: &&Key| key.namespace == "default" && !(keeps_login && key.name == "live");
        let mut keys: Vec<Key> = self.world.server.all().map(|(key, _)| key).filter(is_deleted).cloned().collect();
        self.rng.shuffle(&mut keys);
        for key in keys {
            self.world.server.delete(&key);
            (0..self.rng.u32(..40)).for_each(|_| self.step());
        }
        self.settle()?;
        let unexplained = self.objects().find(|(_, it)| is_terminating(it) && it["status"]["waits"].is_null());
        ensure!(unexplained.is_none(), "{unexplained:?} stays for no reason");
        self.broker().with_messages.remove(&queue("app", "guarded"));
        self.pass_time()?;

        let left: Vec<_> = self.objects().collect();
        ensure!(left.is_empty(), "the deletion hangs: {left:?}");
        let broker = self.broker();
        let protected = [queue("app", "guarded"), queue("app", "retained"), queue("/", "by-hand")];
        ensure!(
            !broker.deleted_with_messages.iter().any(|id| protected.contains(id)),
            "{:?} were deleted with their messages",
            broker.deleted_with_messages
        );
        let rest: BTreeSet<&str> = broker
            .entities
            .keys()
            .filter(|id| !matches!(id.kind, EntityKind::Vhost | EntityKind::VhostLimit) && !id.name.starts_with("amq."))
            .map(|id| &*id.name)
            .filter(|name| !was_foreign || *name != "plain")
            .collect();
        ensure!(!keeps_login || rest == ["by-hand", "retained"].into(), "the broker is left with {rest:?}");
        let is_foreign = |entry: &JournalEntry| matches!(entry, JournalEntry::Deleted(id) | JournalEntry::Declared { id, .. } if id.name == "by-hand");
        ensure!(!self.world.journal.iter().any(is_foreign), "what no manifest declares was touched");
        Ok(())
    }
}

#[test]
fn whatever_the_faults_the_broker_ends_as_declared_and_no_message_is_lost() {
    crate::seeds::play_all(|seed, prints| {
        let mut run = Run::new(Rng::with_seed(seed), None)?;
        let result = run.play();
        run.narrate("the end".into());
        run.narration.iter().filter(|_| prints).for_each(|line| println!("{line}"));
        result
    });
}

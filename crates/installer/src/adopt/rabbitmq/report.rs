//! What a takeover or the way back would do or has done, and what prevents it.

use ashlar_api::ObjectName;
use ashlar_client::text::count;
use serde::Serialize;

use super::{broker::Broker, cluster_operator};
use crate::adopt::assessment::sections;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToAshlar,
    Back,
}

#[derive(Serialize)]
pub struct Report {
    #[serde(skip)]
    direction: Direction,
    /// Whether the brokers have changed hands.
    pub done: bool,
    brokers: Vec<MovedBroker>,
    /// What changes, or does not carry over.
    pub notes: Vec<String>,
    pub obstacles: Vec<String>,
}

#[derive(Serialize)]
struct MovedBroker {
    object: ObjectName,
    pods: usize,
    volumes: usize,
}

impl Report {
    pub(super) fn new(direction: Direction) -> Self {
        Self { direction, done: false, brokers: Vec::new(), notes: Vec::new(), obstacles: Vec::new() }
    }

    /// Lists the broker as one that changes hands, or else lists its obstacles.
    pub(super) fn add(&mut self, broker: &Broker, obstacles: Vec<String>, notes: Vec<String>) {
        let named = |line| format!("{}: {line}", broker.key);
        if obstacles.is_empty() {
            let (pods, volumes) = (broker.pods.len(), broker.claims.len());
            self.brokers.push(MovedBroker { object: broker.key.object_name(), pods, volumes });
            self.notes.extend(notes.into_iter().map(named));
        }
        self.obstacles.extend(obstacles.into_iter().map(named));
    }

    pub fn describe(&self) -> String {
        let line = |MovedBroker { object, pods, volumes }: &MovedBroker| {
            format!("{object}, with {} and {}", count(*pods, "pod"), count(*volumes, "volume"))
        };
        let mut text = sections([
            ("Carries over", &Vec::from_iter(self.brokers.iter().map(line))),
            ("Changes, or does not carry over", &self.notes),
            ("In the way", &self.obstacles),
        ]);
        let brokers = count(self.brokers.len(), "RabbitmqCluster");
        text += &match (self.direction, self.done, self.obstacles.is_empty()) {
            (Direction::ToAshlar, true, true) => format!("Ashlar has taken over {brokers}.\n"),
            (Direction::ToAshlar, true, false) => format!("Ashlar has taken over {brokers}, but not the others.\n"),
            (Direction::ToAshlar, false, true) => {
                "Nothing is in the way, and no pod would restart. Nothing was changed.\n".into()
            }
            (Direction::ToAshlar, false, false) => "Nothing was taken over.\n".into(),
            (Direction::Back, true, _) => format!("{} has taken back {brokers}.\n", cluster_operator::NAME),
            (Direction::Back, false, true) => "Nothing is in the way. Nothing was changed.\n".into(),
            (Direction::Back, false, false) => "Nothing was given back.\n".into(),
        };
        ashlar_client::screen::printable(&text)
    }
}

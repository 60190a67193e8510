//! Wakes the tasks that wait for changes to a topic.
//!
//! A wake-up carries no data. The waiter reads the state itself, so it cannot miss a change.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

pub(crate) struct Watchers<T>(Mutex<HashMap<T, watch::Sender<()>>>);

impl<T> Default for Watchers<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone + Eq + Hash> Watchers<T> {
    pub fn subscribe(self: &Arc<Self>, topic: T) -> Subscription<T> {
        let receiver = self.0.lock().unwrap().entry(topic.clone()).or_default().subscribe();
        Subscription { watchers: self.clone(), topic, receiver: Some(receiver) }
    }

    pub fn notify(&self, topics: impl IntoIterator<Item = T>) {
        let senders = self.0.lock().unwrap();
        topics.into_iter().filter_map(|topic| senders.get(&topic)).for_each(|sender| sender.send_replace(()));
    }

    pub fn notify_all(&self) {
        self.0.lock().unwrap().values().for_each(|sender| sender.send_replace(()));
    }
}

pub struct Subscription<T: Eq + Hash> {
    watchers: Arc<Watchers<T>>,
    topic: T,
    /// The receiver is `None` only while the subscription is being dropped.
    receiver: Option<watch::Receiver<()>>,
}

impl<T: Eq + Hash> Subscription<T> {
    /// Returns once the topic has changed since the subscription began, or since this method last returned.
    pub async fn changed(&mut self) {
        if let Some(receiver) = &mut self.receiver {
            receiver.changed().await.expect("a sender outlives its receivers");
        }
    }
}

impl<T: Eq + Hash> Drop for Subscription<T> {
    fn drop(&mut self) {
        let mut senders = self.watchers.0.lock().unwrap();
        self.receiver = None;
        if senders.get(&self.topic).is_some_and(watch::Sender::is_closed) {
            senders.remove(&self.topic);
        }
    }
}

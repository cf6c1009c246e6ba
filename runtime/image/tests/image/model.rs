//! Random layers, applied by the crate and by a flat model of the specification.

use std::collections::BTreeMap;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::rig::{Layer, Rig, listing};

/// Each path, with the rest of its line in a listing: `/`, `=text` or ` -> text`.
#[derive(Default)]
struct Model(BTreeMap<String, String>);

fn join(folder: &str, name: &str) -> String {
    format!("{folder}/{name}").trim_start_matches('/').into()
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

impl Model {
    fn real(&self, from: &str, path: &str, depth: usize) -> Option<String> {
        let mut at = if path.starts_with('/') { String::new() } else { from.to_owned() };
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let next = if name == ".." { split(&at).0.into() } else { join(&at, name) };
            at = match self.0.get(&next).and_then(|rest| rest.strip_prefix(" -> ")) {
                Some(_) if depth > 30 => return None,
                Some(text) => self.real(&at, text, depth + 1)?,
                None => next,
            };
        }
        Some(at)
    }

    /// The path with its folder's links followed.
    fn place(&self, path: &str) -> Option<String> {
        Some(join(&self.real("", split(path).0, 0)?, split(path).1))
    }

    fn remove(&mut self, path: &str) {
        self.0.retain(|other, _| other != path && !other.starts_with(&format!("{path}/")));
    }

    fn apply(&mut self, layer: &[(String, String)]) -> Option<()> {
        for (path, _) in layer.iter().filter(|(_, rest)| rest == "/") {
            if self.0.get(path).is_some_and(|old| old != "/") {
                self.remove(path);
            }
        }
        for (path, _) in layer.iter().filter(|(path, _)| path.contains(".wh.")) {
            let place = self.place(path)?;
            match place.strip_suffix(".wh..wh..opq") {
                Some(folder) => self.0.retain(|other, _| !other.starts_with(folder)),
                None => self.remove(&place.replace(".wh.", "")),
            }
        }
        for (path, rest) in layer.iter().filter(|(path, _)| !path.contains(".wh.")) {
            let rest = match rest.strip_prefix(" => ") {
                Some(to) => self.0.get(&self.place(to)?).filter(|rest| *rest != "/")?.clone(),
                None => rest.clone(),
            };
            let place = self.place(path)?;
            for (end, _) in place.match_indices('/') {
                (self.0.entry(place[..end].into()).or_insert("/".into()) == "/").then_some(())?;
            }
            if rest != "/" {
                self.remove(&place);
            }
            self.0.insert(place, rest);
        }
        Some(())
    }
}

fn path(random: &mut SmallRng, names: &[&str]) -> String {
    let length = random.random_range(1..=3);
    (0..length).map(|_| *names.choose(random).unwrap()).collect::<Vec<_>>().join("/")
}

fn entry(random: &mut SmallRng) -> (String, String) {
    let names = ["a", "b", "c", "d"];
    let own = path(random, &names);
    let (folder, name) = split(&own);
    let link = path(random, &["a", "b", "c", "..", ".."]);
    match random.random_range(0..40) {
        0..10 => (own, "/".into()),
        10..22 => (own, format!("={}", random.random::<u16>())),
        22..27 => (own, format!(" -> {link}")),
        27..30 => (own, format!(" -> /{link}")),
        30 => (own, format!(" => {}", path(random, &names))),
        31..37 => (join(folder, &format!(".wh.{name}")), String::new()),
        _ => (join(folder, ".wh..wh..opq"), String::new()),
    }
}

#[tokio::test]
async fn layers_apply_as_the_model_says() {
    let mut applied = 0;
    for seed in 0..600 {
        let (rig, mut random) = (Rig::new(), SmallRng::seed_from_u64(seed));
        let layers: Vec<Vec<_>> =
            (0..3).map(|_| (0..4).map(|_| entry(&mut random)).collect()).collect();
        let lines = |layer: &[(String, String)]| -> Vec<_> {
            layer.iter().map(|(path, rest)| format!("{path}{rest}")).collect()
        };
        let mut model = Model::default();
        let fits = layers.iter().try_for_each(|layer| model.apply(layer));
        let expected = fits.map(|()| lines(&model.0.into_iter().collect::<Vec<_>>()));
        let tars: Vec<_> = layers.iter().map(|layer| Layer::of(&lines(layer))).collect();
        let found = rig.unpack(&tars).await.map(|image| listing(&image));
        assert_eq!(found.as_ref().ok(), expected.as_ref(), "seed {seed}: {layers:?}: {found:?}");
        applied += usize::from(found.is_ok());
    }
    assert!((200..590).contains(&applied), "{applied} of the images could be applied");
}

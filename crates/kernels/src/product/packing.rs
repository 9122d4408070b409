//! Packing a batch's inputs once for each form that its products need.
//!
//! A batch of one panel is packed by each thread for itself, which takes no longer than waiting for
//! another would. A larger batch is packed by all threads together: each takes panels until none are left,
//! and then waits for those that others are still at. So no thread waits for one that has not started.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use super::inputs::Inputs;
use crate::Product;
use crate::families::{Form, InputPanel, Plan, Request, Unsuited};
use crate::scratch::first_items;

/// A waiting thread offers its core to others after these, since the one that it waits for may need it.
const MOST_SPINS: u32 = 2000;

/// Products with equal keys share their panels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    form: Form,
    pub(super) plan: Plan,
}

impl Key {
    pub(super) fn of(product: &Product<'_>, batch: usize) -> Self {
        let family = product.weights.family();
        Self { form: family.form(), plan: family.plan(product.request(batch)) }
    }
}

fn pack_panel(
    product: &Product<'_>,
    plan: &Plan,
    inputs: &Inputs<'_>,
    index: usize,
    panel: &mut InputPanel,
) -> Result<(), Unsuited> {
    let own = index * plan.panel_inputs..plan.batch.min((index + 1) * plan.panel_inputs);
    inputs.with_f32(plan.target, own, |x| product.weights.family().pack(plan, x, panel))
}

/// The panels that one thread has packed for itself.
#[derive(Default)]
pub(super) struct OwnPanels {
    /// For the first of `panels`: what they were asked for as, and the plan that they turned out to suit.
    packed: Vec<(Key, Plan)>,
    panels: Vec<Vec<InputPanel>>,
}

impl OwnPanels {
    /// For other inputs.
    pub(super) fn clear(&mut self) {
        self.packed.clear();
    }

    /// Packs them if need be. If the inputs do not suit the key's plan, the one that is given is more exact.
    pub(super) fn get(
        &mut self,
        key: Key,
        product: &Product<'_>,
        inputs: &Inputs<'_>,
    ) -> (Plan, &[InputPanel]) {
        let found = self.packed.iter().position(|(packed, _)| *packed == key);
        let index = found.unwrap_or_else(|| self.pack(key, product, inputs));
        let (_, plan) = self.packed[index];
        (plan, &self.panels[index][..plan.panels()])
    }

    fn pack(&mut self, key: Key, product: &Product<'_>, inputs: &Inputs<'_>) -> usize {
        let index = self.packed.len();
        let panels = &mut first_items(&mut self.panels, index + 1)[index];
        let mut plan = key.plan;
        loop {
            let mut each = first_items(panels, plan.panels()).iter_mut().enumerate();
            if each
                .try_for_each(|(index, panel)| pack_panel(product, &plan, inputs, index, panel))
                .is_ok()
            {
                break;
            }
            let precision = plan.precision.more_exact().expect("exact plans suit all inputs");
            plan =
                product.weights.family().plan(Request { precision, ..product.request(plan.batch) });
        }
        self.packed.push((key, plan));
        index
    }
}

/// The panels that the threads of one parallel region pack together.
#[derive(Default)]
pub(super) struct SharedPanels {
    /// Those without a key only keep their memory.
    forms: Vec<SharedForm>,
}

#[derive(Default)]
struct SharedForm {
    key: Option<Key>,
    /// A thread takes a panel out while it packs that.
    panels: RwLock<Vec<InputPanel>>,
    taken: AtomicUsize,
    done: AtomicUsize,
    is_unsuited: AtomicBool,
}

impl SharedPanels {
    /// Makes room for those of `keys` that have several panels.
    pub(super) fn expect(&mut self, keys: impl Iterator<Item = Key>) {
        self.forms.iter_mut().for_each(|form| form.key = None);
        let mut count = 0;
        for key in keys.filter(|key| key.plan.panels() > 1) {
            if self.find(key).is_none() {
                let form = &mut first_items(&mut self.forms, count + 1)[count];
                let mut panels = std::mem::take(&mut *form.lock());
                first_items(&mut panels, key.plan.panels());
                *form =
                    SharedForm { key: Some(key), panels: panels.into(), ..SharedForm::default() };
                count += 1;
            }
        }
    }

    fn find(&self, key: Key) -> Option<&SharedForm> {
        self.forms.iter().find(|form| form.key == Some(key))
    }

    /// Helps to pack the panels of `key`, and lends them. There are none if they were not expected, or if
    /// the inputs do not suit the plan.
    pub(super) fn get(
        &self,
        key: Key,
        product: &Product<'_>,
        inputs: &Inputs<'_>,
    ) -> Option<impl std::ops::Deref<Target = Vec<InputPanel>>> {
        let form = self.find(key)?;
        let count = key.plan.panels();
        while let index = form.taken.fetch_add(1, Ordering::Relaxed)
            && index < count
        {
            let mut packing = Packing { form, is_suited: false };
            let mut panel = std::mem::take(&mut form.lock()[index]);
            packing.is_suited = pack_panel(product, &key.plan, inputs, index, &mut panel).is_ok();
            form.lock()[index] = panel;
        }
        let mut spins = 0;
        while form.done.load(Ordering::Acquire) < count {
            spins = MOST_SPINS.min(spins + 1);
            if spins < MOST_SPINS { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        let is_suited = !form.is_unsuited.load(Ordering::Relaxed);
        is_suited.then(|| form.panels.read().unwrap_or_else(PoisonError::into_inner))
    }
}

impl SharedForm {
    fn lock(&self) -> RwLockWriteGuard<'_, Vec<InputPanel>> {
        self.panels.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// It reports a panel as done even after a panic, so that nobody waits for ever.
struct Packing<'a> {
    form: &'a SharedForm,
    is_suited: bool,
}

impl Drop for Packing<'_> {
    fn drop(&mut self) {
        self.form.is_unsuited.fetch_or(!self.is_suited, Ordering::Relaxed);
        self.form.done.fetch_add(1, Ordering::Release);
    }
}

//! The future that moves a channel's bytes. It has a task, and whoever writes to a stream may also
//! run it there and then: waking that task would often wake a second thread too.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use tokio::task::JoinHandle;

type Moving = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone, Default)]
pub(crate) struct Driver {
    /// `None` once it has ended, or its task has.
    moving: Arc<Mutex<Option<Moving>>>,
    bell: Arc<Bell>,
    is_stopped: Arc<AtomicBool>,
}

/// A driver whose task has been spawned.
pub(crate) struct Running(Driver, JoinHandle<()>);

/// The future's one waker, whoever polls it.
#[derive(Default)]
struct Bell(Mutex<Ringing>);

#[derive(Default)]
struct Ringing {
    task: Option<Waker>,
    /// While a writer stands in for the task: whether there is something to do.
    held: Option<bool>,
}

/// The driver's own task. Dropping it drops the future.
struct Task(Driver);

/// A writer that stands in for the task. It hands back even if it panics.
struct Holding<'a>(&'a Arc<Bell>);

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let task = match &mut *locked(&self.0) {
            Ringing { held: Some(rung), .. } => return *rung = true,
            Ringing { task, .. } => task.take(),
        };
        task.into_iter().for_each(Waker::wake);
    }
}

impl Holding<'_> {
    /// Whether there has been something to do since the last call.
    fn heard(&self) -> bool {
        locked(&self.0.0).held.replace(false) == Some(true)
    }
}

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        let held = locked(&self.0.0).held.take();
        if held == Some(true) || std::thread::panicking() {
            self.0.wake_by_ref();
        }
    }
}

impl Driver {
    pub(crate) fn spawn(self, moving: impl Future<Output = ()> + Send + 'static) -> Running {
        *locked(&self.moving) = Some(Box::pin(moving));
        Running(self.clone(), tokio::spawn(Task(self)))
    }

    /// Runs `write`, and then moves what it has written, unless another thread is at that.
    pub(crate) fn after<T>(&self, write: impl FnOnce() -> T) -> T {
        let moving = self.moving.try_lock().ok();
        let Some(mut moving) = moving.filter(|_| !self.is_stopped.load(Ordering::SeqCst)) else {
            return write();
        };
        let holding = Holding(&self.bell);
        holding.heard();
        let written = write();
        if holding.heard() && self.poll(&mut moving).is_ready() {
            self.bell.wake_by_ref();
        }
        written
    }

    /// The future is taken out meanwhile, so that a panic ends it.
    fn poll(&self, moving: &mut Option<Moving>) -> Poll<()> {
        let Some(mut future) = moving.take() else { return Poll::Ready(()) };
        let polled = future.as_mut().poll(&mut Context::from_waker(&self.bell.clone().into()));
        *moving = polled.is_pending().then_some(future);
        polled
    }
}

impl Running {
    pub(crate) fn stop(&self) {
        self.0.is_stopped.store(true, Ordering::SeqCst);
        self.1.abort();
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.1.is_finished()
    }
}

impl Future for Task {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let mut moving = locked(&self.0.moving);
        locked(&self.0.bell.0).task = Some(context.waker().clone());
        self.0.poll(&mut moving)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        locked(&self.0.moving).take();
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;

    use tokio::sync::mpsc;

    use super::*;

    const END: usize = 0;
    const PANIC: usize = 13;

    /// A driver that adds up what it is sent.
    async fn adding() -> (mpsc::UnboundedSender<usize>, Arc<AtomicUsize>, Running) {
        let ((sender, mut numbers), sum) =
            (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let own = sum.clone();
        let running = Driver::default().spawn(async move {
            while let Some(number) = numbers.recv().await.filter(|it| *it != END) {
                assert_ne!(number, PANIC);
                own.fetch_add(number, Ordering::SeqCst);
            }
        });
        tokio::task::yield_now().await;
        (sender, sum, running)
    }

    #[tokio::test]
    async fn a_writer_moves_its_own_bytes_and_the_task_learns_of_an_end() {
        let (sender, sum, Running(driver, task)) = adding().await;
        driver.after(|| sender.send(7)).unwrap();
        assert_eq!(sum.load(Ordering::SeqCst), 7);
        driver.after(|| sender.send(END)).unwrap();
        task.await.unwrap();
    }

    #[tokio::test]
    async fn a_panic_under_a_writer_ends_the_task() {
        let (sender, _, Running(driver, task)) = adding().await;
        assert!(catch_unwind(AssertUnwindSafe(|| driver.after(|| sender.send(PANIC)))).is_err());
        task.await.unwrap();
    }

    #[tokio::test]
    async fn nothing_moves_once_it_is_stopped() {
        let (sender, sum, running) = adding().await;
        running.stop();
        running.0.after(|| sender.send(7)).unwrap();
        assert!(running.1.await.is_err() && sender.is_closed());
        assert_eq!(sum.load(Ordering::SeqCst), 0);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn writers_that_race_lose_no_wake_up() {
        for _ in 0..200 {
            let (sender, sum, Running(driver, task)) = adding().await;
            std::thread::scope(|threads| {
                threads.spawn(|| (0..100).try_for_each(|_| sender.send(1)));
                threads.spawn(|| (0..100).try_for_each(|_| driver.after(|| sender.send(1))));
                (0..100).for_each(|_| driver.after(|| sender.send(1)).unwrap());
            });
            driver.after(|| sender.send(END)).unwrap();
            task.await.unwrap();
            assert_eq!(sum.load(Ordering::SeqCst), 300);
        }
    }
}

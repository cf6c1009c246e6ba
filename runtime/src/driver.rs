//! The future that moves a channel's bytes. It has a task, and whoever writes to a stream may also
//! run it there and then: waking that task would often wake a second thread too.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

type Moving = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone, Default)]
pub(crate) struct Driver {
    /// `None` once it has ended, or its task has.
    moving: Arc<Mutex<Option<Moving>>>,
    bell: Arc<Bell>,
}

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
pub(crate) struct Task(Driver);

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

impl Driver {
    pub(crate) fn task(&self, moving: impl Future<Output = ()> + Send + 'static) -> Task {
        *locked(&self.moving) = Some(Box::pin(moving));
        Task(self.clone())
    }

    /// Runs `write`, and then moves what it has written, unless another thread is at that.
    pub(crate) fn after<T>(&self, write: impl FnOnce() -> T) -> T {
        let Ok(mut moving) = self.moving.try_lock() else { return write() };
        let hold = |held| std::mem::replace(&mut locked(&self.bell.0).held, held) == Some(true);
        hold(Some(false));
        let written = write();
        let has_ended = hold(Some(false)) && self.poll(&mut moving).is_ready();
        let is_due = hold(None) || has_ended;
        drop(moving);
        if is_due {
            self.bell.wake_by_ref();
        }
        written
    }

    fn poll(&self, moving: &mut Option<Moving>) -> Poll<()> {
        if let Some(future) = moving {
            let waker = Waker::from(self.bell.clone());
            std::task::ready!(future.as_mut().poll(&mut Context::from_waker(&waker)));
            *moving = None;
        }
        Poll::Ready(())
    }
}

impl Future for Task {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let mut moving = locked(&self.0.moving);
        *locked(&self.0.bell.0) = Ringing { task: Some(context.waker().clone()), held: None };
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
    use std::sync::atomic::{AtomicUsize, Ordering};

    use tokio::sync::mpsc;

    use super::*;

    /// It adds up what it is sent, and ends at a zero.
    fn adding(driver: &Driver) -> (mpsc::UnboundedSender<usize>, Arc<AtomicUsize>, Task) {
        let ((sender, mut numbers), sum) =
            (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let own = sum.clone();
        let task = driver.task(async move {
            while let Some(number @ 1..) = numbers.recv().await {
                own.fetch_add(number, Ordering::SeqCst);
            }
        });
        (sender, sum, task)
    }

    #[tokio::test]
    async fn a_writer_moves_its_own_bytes_and_the_task_learns_of_an_end() {
        let driver = Driver::default();
        let (sender, sum, task) = adding(&driver);
        let task = tokio::spawn(task);
        tokio::task::yield_now().await;
        driver.after(|| sender.send(7)).unwrap();
        assert_eq!(sum.load(Ordering::SeqCst), 7);
        driver.after(|| sender.send(0)).unwrap();
        task.await.unwrap();
    }

    #[test]
    fn nothing_moves_once_the_task_is_gone() {
        let driver = Driver::default();
        let (sender, _, task) = adding(&driver);
        drop(task);
        assert!(driver.after(|| sender.send(7)).is_err());
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn writers_that_race_lose_no_wake_up() {
        for _ in 0..200 {
            let driver = Driver::default();
            let (sender, sum, task) = adding(&driver);
            let task = tokio::spawn(task);
            std::thread::scope(|threads| {
                threads.spawn(|| (0..100).try_for_each(|_| sender.send(1)));
                threads.spawn(|| (0..100).try_for_each(|_| driver.after(|| sender.send(1))));
                (0..100).for_each(|_| driver.after(|| sender.send(1)).unwrap());
            });
            driver.after(|| sender.send(0)).unwrap();
            task.await.unwrap();
            assert_eq!(sum.load(Ordering::SeqCst), 300);
        }
    }
}

/* Tells the kernel when one of its dashboards is in sight, and shows the pictures that come. */
export default {
  initialize({ model }) {
    const boards = () => [
      ...document.querySelectorAll(`[data-nbdist-watch="${model.get("mark") || "none"}"]`),
    ];
    const inSight = (board) => {
      const box = board.getBoundingClientRect();
      return box.height > 0 && box.bottom > 0 && box.top < innerHeight;
    };
    let said = 0;
    let heard = 0;
    let drawn = 0;
    model.on("msg:custom", (picture) => {
      heard = picture.heard;
      drawn = Date.now();
      for (const board of boards()) {
        if (getSelection().isCollapsed || !getSelection().containsNode(board, true)) {
          board.innerHTML = picture.html;
        }
      }
    });
    const timer = setInterval(() => {
      const now = Date.now();
      if (now - drawn > 5000) {
        for (const board of boards()) {
          const stamp = board.querySelector(".nbd-stamp");
          if (stamp) stamp.textContent = stamp.textContent.replace("Live", "As of");
        }
      }
      /* A busy kernel only queues what it is told, so it is told seldom until it has heard. */
      const waiting = heard != said && now - said < 30000;
      if (document.hidden || waiting || !boards().some(inSight)) return;
      said = now;
      model.send(said);
    }, 1000);
    return () => clearInterval(timer);
  },
};
